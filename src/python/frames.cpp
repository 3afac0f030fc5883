// Reads a running function's variables and leaves no trace. Before Python 3.13, `f_locals` keeps
// a copy on the frame: what the function drops would live on, and its `locals()` would change.

#include "python/bindings.hpp"

#if PY_VERSION_HEX < 0x030C0000
#include <internal/pycore_frame.h>
#endif

namespace xspawn::python {
namespace {

// Null if it is unbound.
py::object variable_of(PyFrameObject* frame, py::handle name) {
#if PY_VERSION_HEX < 0x030C0000
    const auto index = PySequence_Index(frame->f_frame->f_code->co_localsplusnames, name.ptr());
    PyObject* value = index < 0 ? nullptr : frame->f_frame->localsplus[index];
    value = Py_XNewRef(value != nullptr && PyCell_Check(value) ? PyCell_GET(value) : value);
#else
    PyObject* value = PyFrame_GetVar(frame, name.ptr());
#endif
    PyErr_Clear();
    return py::reinterpret_steal<py::object>(value);
}

py::object variables_of(py::handle frame, const py::iterable& names) {
    if (!PyFrame_Check(frame.ptr())) {
        throw py::type_error("expected a frame");
    }
    if ((frame.attr("f_code").attr("co_flags").cast<int>() & CO_OPTIMIZED) == 0) {
        return frame.attr("f_locals"); // A module's or a class's own namespace, and no copy.
    }
    py::dict found;
    for (const auto& name : names) {
        if (const auto value = variable_of(reinterpret_cast<PyFrameObject*>(frame.ptr()), name)) {
            found[name] = value;
        }
    }
    return found;
}

} // namespace

void bind_frames(py::module_& module) {
    module.def("variables_of", variables_of);
}

} // namespace xspawn::python
