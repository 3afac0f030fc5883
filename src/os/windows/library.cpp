#include "os/library.hpp"

#include "os/windows/handles.hpp"

namespace xspawn::os {

const char* const cuda_driver = "nvcuda.dll";

bool load_library(const char* name) {
    return ::LoadLibraryExA(name, nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32) != nullptr;
}

void* find_loaded(const char* library, const char* function) {
    auto* loaded = ::GetModuleHandleA(library);
    return loaded != nullptr ? reinterpret_cast<void*>(::GetProcAddress(loaded, function))
                             : nullptr;
}

} // namespace xspawn::os
