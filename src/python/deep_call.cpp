// Lets pickle recurse as deep as a long chain of objects needs.

#include "os/stack.hpp"
#include "python/bindings.hpp"

namespace xspawn::python {
namespace {

constexpr std::size_t stack_bytes = std::size_t{8} << 30;
// One of pickle's levels takes less than a third of this.
constexpr int levels = stack_bytes / 1024;

// Python counts levels up to 3.13. Later it compares addresses.
PyObject* call_without_limit(PyObject* function, [[maybe_unused]] std::span<char> stack) {
    auto* thread = PyThreadState_Get();
#if PY_VERSION_HEX >= 0x030E0100
    PyUnstable_ThreadState_SetStackProtection(thread, stack.data(), stack.size());
    PyObject* result = PyObject_CallNoArgs(function);
    PyUnstable_ThreadState_ResetStackProtection(thread);
#elif PY_VERSION_HEX >= 0x030E0000
    PyErr_SetString(PyExc_RecursionError, "a chain this long needs Python 3.14.1");
    PyObject* result = nullptr;
#else
#if PY_VERSION_HEX >= 0x030C0000
    int& remaining = thread->c_recursion_remaining;
#else
    int& remaining = thread->recursion_remaining;
#endif
    remaining += levels;
    PyObject* result = PyObject_CallNoArgs(function);
    remaining -= levels;
#endif
    return result;
}

} // namespace

void bind_deep_call(py::module_& module) {
    module.def("call_deep", [](const py::object& function) {
        PyObject* result = nullptr;
        os::run_on_new_stack(stack_bytes, [&](std::span<char> stack) {
            result = call_without_limit(function.ptr(), stack);
        });
        if (result == nullptr) {
            throw py::error_already_set();
        }
        return py::reinterpret_steal<py::object>(result);
    });
}

} // namespace xspawn::python
