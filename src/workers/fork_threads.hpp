// Which of this process's threads stand in the way of a fork, whose child has none of them.
#pragma once

#include <optional>
#include <set>

namespace xspawn::workers {

// The name of the threads that xspawn and its kernel start. A new thread takes its starter's name.
constexpr auto own_thread_name = "xspawn-own";

// The other threads, less those in `ignored` and those whose libraries look after them in a fork.
std::set<int> foreign_threads(const std::set<int>& ignored);

// Those of `threads` that a fork would leave behind. OpenBLAS, for one, ends its pool before any
// fork and starts it again when it is needed. Only a trial fork can tell, so this makes one.
std::set<int> threads_lost_in_fork(std::set<int> threads);

// Waits for a moment in which all of `threads` wait. Returns one that kept computing instead.
// The caller must not hold the GIL, or a thread that wants it would seem to be waiting.
std::optional<int> find_computing_thread(const std::set<int>& threads);

} // namespace xspawn::workers
