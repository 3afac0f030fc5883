// Running a call on a stack of its own, in the same thread.
#pragma once

#include <functional>
#include <span>

namespace xspawn::os {

// Only the pages that it uses take memory. `call` is given the stack, and must not throw.
void run_on_new_stack(std::size_t bytes, const std::function<void(std::span<char>)>& call);

} // namespace xspawn::os
