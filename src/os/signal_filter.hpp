// Deciding about SIGINT by who has sent it. On Windows, where only xspawn sends it, none is needed.
#pragma once

#include <span>
#include <string>

namespace xspawn::os {

// Runs in a signal handler. The sender is 0 for this process itself, and for the system.
using interrupt_test = bool (*)(int sender);

// The present handler runs only if `passes`. Does nothing where SIGINT is ignored or fatal.
void filter_interrupts(interrupt_test passes);
// SIGINT is unblocked, and only calls `tell`.
void catch_interrupts(interrupt_test tell);

// For the start of a small file. Both are safe in a handler, and ignore errors.
void read_in_handler(const std::string& path, std::span<std::byte> into);
void write_in_handler(const std::string& path, std::span<const std::byte> data);
// Likewise, but not on Windows. The first gives the part that was read.
std::string_view read_once(int fd, std::span<char> into);
void write_once(int fd, std::string_view data);

} // namespace xspawn::os
