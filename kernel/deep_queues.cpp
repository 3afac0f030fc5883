#include "deep_queues.hpp"

#include "interpose.hpp"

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

XSPAWN_INSTEAD_OF(void*, zmq_socket)(void* context, int type) {
    static const auto original = XSPAWN_ORIGINAL(zmq_socket);
    void* socket = original(context, type);
    if (deepen && socket != nullptr) {
        constexpr int depth = 500'000;
        zmq_setsockopt(socket, ZMQ_SNDHWM, &depth, sizeof depth);
        zmq_setsockopt(socket, ZMQ_RCVHWM, &depth, sizeof depth);
    }
    return socket;
}
