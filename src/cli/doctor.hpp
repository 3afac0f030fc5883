// xspawn doctor: what works on this host, the cure for what does not, and a self-test.
#pragma once

#include "cli/installation.hpp"

namespace xspawn::cli {

// Returns 1 if something that xspawn needs is broken. A missing engine or GPU is only a note.
int doctor(const installation& own);

} // namespace xspawn::cli
