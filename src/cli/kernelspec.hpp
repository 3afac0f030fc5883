// `xspawn register`: this environment's kernel, for a Jupyter that is installed elsewhere.
#pragma once

#include "cli/installation.hpp"

namespace xspawn::cli {

// Into the user's folder of kernels, unless a `prefix` is given.
int register_kernel(const installation& own, const std::string& name, const std::string& prefix);

} // namespace xspawn::cli
