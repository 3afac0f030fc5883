#include "os/library.hpp"

#include <dlfcn.h>

namespace xspawn::os {

const char* const cuda_driver = "libcuda.so.1";

bool load_library(const char* name) {
    return ::dlopen(name, RTLD_LAZY) != nullptr;
}

void* find_loaded(const char* library, const char* function) {
    void* loaded = ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (loaded == nullptr) {
        return nullptr;
    }
    void* found = ::dlsym(loaded, function);
    ::dlclose(loaded);
    return found;
}

} // namespace xspawn::os
