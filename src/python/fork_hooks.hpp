// What Python must do around a fork. Where there is none, no_fork_hooks.cpp takes the source's
// place.
#pragma once

namespace xspawn::python {

void before_fork();
void after_fork(bool in_child);

} // namespace xspawn::python
