#include "os/cuda.hpp"

#include "os/library.hpp"

namespace xspawn::os {
namespace {

constexpr int not_initialised = 3;

// Also gives `not_initialised` where the driver is not loaded.
template <class... Arguments>
int call(const char* name, Arguments... arguments) {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(find_loaded(cuda_driver, name));
    return function != nullptr ? function(arguments...) : not_initialised;
}

} // namespace

bool cuda_is_loaded() {
    return find_loaded(cuda_driver, "cuInit") != nullptr;
}

bool cuda_initialised() {
    int count = 0;
    return call("cuDeviceGetCount", &count) != not_initialised;
}

bool is_pinned(std::uintptr_t address) {
    constexpr int memory_type = 2;
    constexpr unsigned on_host = 1;
    unsigned type = 0;
    return call("cuPointerGetAttribute", &type, memory_type, address) == 0 && type == on_host;
}

int count_cuda_devices() {
    int count = 0;
    const bool is_known = load_library(cuda_driver) && call("cuInit", 0U) == 0 &&
                          call("cuDeviceGetCount", &count) == 0;
    return is_known ? count : 0;
}

} // namespace xspawn::os
