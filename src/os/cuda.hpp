// NVIDIA's driver. Only count_cuda_devices loads or initialises it.
#pragma once

#include <cstdint>

namespace xspawn::os {

bool cuda_is_loaded();
// Whether anything in this process has initialised it.
bool cuda_initialised();
// Whether it has pinned the host memory at this address.
bool is_pinned(std::uintptr_t address);
int count_cuda_devices();

} // namespace xspawn::os
