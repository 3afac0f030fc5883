// Shared libraries that xspawn is not linked with.
#pragma once

namespace xspawn::os {

extern const char* const cuda_driver;

bool load_library(const char* name);
// Null unless the library has been loaded, and has that function.
void* find_loaded(const char* library, const char* function);

} // namespace xspawn::os
