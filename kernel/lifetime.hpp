// What ties the kernel's life to its server's, and its subprocesses' to its own.
#pragma once

#include <atomic>

namespace xspawn::kernel {

// A kernel whose server has gone can never be reached again, so it ends; the guardian clears up
// after it. A kernel that Jupyter has not tied to a parent lives on.
void exit_with_parent();
// Asks the subprocesses of cells to end. One that has left the kernel's process group or lost its
// parent, as with `nohup ... &`, is meant to live on.
void end_subprocesses();
// The running request gets one KeyboardInterrupt.
void interrupt_for_shutdown(const std::atomic<bool>& is_running);

} // namespace xspawn::kernel
