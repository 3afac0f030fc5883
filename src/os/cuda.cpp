#include "os/cuda.hpp"

#include <dlfcn.h>

namespace xspawn::os {
namespace {

constexpr const char* driver_name = "libcuda.so.1";
constexpr int not_initialised = 3;

// Also gives `not_initialised` where the driver is not loaded.
template <class... Arguments>
int call(const char* name, Arguments... arguments) {
    void* driver = ::dlopen(driver_name, RTLD_LAZY | RTLD_NOLOAD);
    if (driver == nullptr) {
        return not_initialised;
    }
    const auto function = reinterpret_cast<int (*)(Arguments...)>(::dlsym(driver, name));
    const int result = function != nullptr ? function(arguments...) : not_initialised;
    ::dlclose(driver);
    return result;
}

} // namespace

bool cuda_is_loaded() {
    void* driver = ::dlopen(driver_name, RTLD_LAZY | RTLD_NOLOAD);
    return driver != nullptr && ::dlclose(driver) == 0;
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
    const bool is_known = ::dlopen(driver_name, RTLD_LAZY) != nullptr && call("cuInit", 0U) == 0 &&
                          call("cuDeviceGetCount", &count) == 0;
    return is_known ? count : 0;
}

} // namespace xspawn::os
