#include "deep_queues.hpp"

#include <dlfcn.h>
#include <zmq.h>

namespace {
thread_local bool deepen = false; // NOLINT
} // namespace

xspawn::kernel::deep_queues::deep_queues() {
    deepen = true;
}

xspawn::kernel::deep_queues::~deep_queues() {
    deepen = false;
}

extern "C" __attribute__((visibility("default"))) void* zmq_socket(void* context, int type) {
    static const auto original =
        reinterpret_cast<void* (*)(void*, int)>(::dlsym(RTLD_NEXT, "zmq_socket"));
    void* socket = original(context, type);
    if (deepen && socket != nullptr) {
        constexpr int depth = 500'000;
        zmq_setsockopt(socket, ZMQ_SNDHWM, &depth, sizeof depth);
        zmq_setsockopt(socket, ZMQ_RCVHWM, &depth, sizeof depth);
    }
    return socket;
}
