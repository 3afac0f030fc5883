#include "python/fork_hooks.hpp"

#include <Python.h>

namespace xspawn::python {

void before_fork() {
    PyOS_BeforeFork();
}

void after_fork(bool in_child) {
    in_child ? PyOS_AfterFork_Child() : PyOS_AfterFork_Parent();
}

} // namespace xspawn::python
