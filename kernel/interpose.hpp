// Standing in front of a C function that xeus-zmq calls. Linked statically, that takes the linker's
// --wrap; see CMakeLists.txt.
#pragma once

// NOLINTBEGIN: these spell out the linker's names.
#ifdef XSPAWN_SELF_CONTAINED
#define XSPAWN_INSTEAD_OF(result, name)                                                            \
    extern "C" decltype(name) __real_##name;                                                       \
    extern "C" result __wrap_##name
#define XSPAWN_ORIGINAL(name) __real_##name
#else
#include <dlfcn.h>
#define XSPAWN_INSTEAD_OF(result, name)                                                            \
    extern "C" __attribute__((visibility("default"))) result name
#define XSPAWN_ORIGINAL(name) reinterpret_cast<decltype(&name)>(::dlsym(RTLD_NEXT, #name))
#endif
// NOLINTEND
