// What ties the kernel's life to its server's, and its subprocesses' to its own.
#pragma once

namespace xspawn::kernel {

// A kernel whose server has gone can never be reached again, so it ends; the guardian clears up
// after it. A kernel that Jupyter has not tied to a parent lives on.
void exit_with_parent();
// Asks the subprocesses that cells have left in the kernel's process group to end.
void end_subprocesses();

} // namespace xspawn::kernel
