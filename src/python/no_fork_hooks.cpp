#include "python/fork_hooks.hpp"

namespace xspawn::python {

void before_fork() {}
void after_fork(bool /*in_child*/) {}

} // namespace xspawn::python
