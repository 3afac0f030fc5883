// `xspawn doctor --gpu`: what cannot be tested without a device, in a real kernel.
#pragma once

#include "cli/installation.hpp"

namespace xspawn::cli {

// Prints a line for each check, and returns 1 if any has failed.
int check_gpus(const installation& own);

} // namespace xspawn::cli
