// The tracker of libraries' state, and the hook around imports, for Python.

#include "python/state_tracker.hpp"

namespace xspawn::python {
namespace {

// Calls `before(spec)`, the function, and `after(spec)`. In C++ it adds no frame, which
// tracebacks would show and a warning's stacklevel would count.
py::object around(const py::object& function, const py::object& before, const py::object& after) {
    return py::cpp_function([=](const py::args& args) {
        before(args[0]);
        auto result =
            py::reinterpret_steal<py::object>(PyObject_Call(function.ptr(), args.ptr(), nullptr));
        if (!result) {
            py::error_already_set failure;
            after(args[0]);
            throw std::move(failure);
        }
        after(args[0]);
        return result;
    });
}

// Each (module, name) that is bound to the object.
py::list attribute_names(py::handle object) {
    py::list found;
    for (const auto& [name, module] : py::handle(PyImport_GetModuleDict()).cast<py::dict>()) {
        PyObject* names = PyModule_Check(module.ptr()) ? PyModule_GetDict(module.ptr()) : nullptr;
        PyObject* key = nullptr;
        PyObject* value = nullptr;
        for (Py_ssize_t at = 0; names != nullptr && PyDict_Next(names, &at, &key, &value) != 0;) {
            if (value == object.ptr()) {
                found.append(py::make_tuple(name, py::handle(key)));
            }
        }
    }
    return found;
}

} // namespace

void bind_state(py::module_& module) {
    py::class_<state_tracker>(module, "StateTracker")
        .def(py::init<py::object>())
        .def("ignore", &state_tracker::ignore)
        .def("add_modules", &state_tracker::add_modules)
        .def("look", &state_tracker::look)
        .def("path_of", &state_tracker::path_of)
        .def("knows", &state_tracker::knows);
    module.def("around", around);
    module.def("attribute_names", attribute_names);
}

} // namespace xspawn::python
