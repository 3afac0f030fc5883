// The doctor's checks that run as cells in a real kernel.
#pragma once

#include "cli/installation.hpp"

namespace xspawn::cli {

// `file` is one of xspawn/_programs/. Prints a line for each check, and returns 1 if any has
// failed.
int run_checks(const installation& own, const std::string& file);

} // namespace xspawn::cli
