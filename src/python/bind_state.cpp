// The tracker of libraries' state, and the hook around imports, for Python.

#include "python/cache_clearings.hpp"
#include "python/state_tracker.hpp"

namespace xspawn::python {
namespace {

// Calls `before(spec)`, the function, and `after(spec, has_succeeded)`. In C++ it adds no frame,
// which tracebacks would show and a warning's stacklevel would count.
py::object around(const py::object& function, const py::object& before, const py::object& after) {
    return py::cpp_function([=](const py::args& args) {
        before(args[0]);
        auto result =
            py::reinterpret_steal<py::object>(PyObject_Call(function.ptr(), args.ptr(), nullptr));
        if (!result) {
            py::error_already_set failure;
            after(args[0], false);
            throw std::move(failure);
        }
        after(args[0], true);
        return result;
    });
}

// The (key, result) of each entry of a functools.lru_cache, the least recently used first.
py::list cache_entries(py::handle cache) {
    if (!is_lru_cache(cache.ptr())) {
        throw py::type_error("this is not a functools.lru_cache");
    }
    std::vector<held> content;
    read_content(access::cached, cache.ptr(), content);
    // Making a tuple may run the collector, and with it code that empties the cache.
    std::vector<std::pair<py::object, py::object>> entries;
    entries.reserve(content.size());
    for (const auto& [key, result] : content) {
        entries.emplace_back(py::reinterpret_borrow<py::object>(key),
                             py::reinterpret_borrow<py::object>(result));
    }
    return py::cast(entries);
}

// Unlike an assignment to `__dict__`, this works for native classes too, such as SimpleNamespace.
void set_attribute_dict(py::handle object, const py::dict& attributes) {
#if PY_VERSION_HEX >= 0x030D0000
    // PyObject_GenericSetDict would leave the values inside the object in force, and hide the dict.
    if (PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_INLINE_VALUES)) {
        if (PyObject_GenericSetAttr(object.ptr(), py::str("__dict__").ptr(), attributes.ptr()) !=
            0) {
            throw py::error_already_set();
        }
        return;
    }
#endif
    if (PyObject_GenericSetDict(object.ptr(), attributes.ptr(), nullptr) != 0) {
        throw py::error_already_set();
    }
}

} // namespace

void bind_state(py::module_& module) {
    py::class_<state_tracker>(module, "StateTracker")
        .def(py::init<py::object>())
        .def("close", &state_tracker::close)
        .def("look", &state_tracker::look, py::arg("packages"), py::arg("moment"),
             py::arg("polls_collections") = false)
        .def("absorb", &state_tracker::absorb, py::arg("modules"), py::arg("packages"),
             py::arg("polls_collections") = false)
        .def("set_foreign", &state_tracker::set_foreign)
        .def("changes_since", &state_tracker::changes_since)
        .def_property_readonly("serial", &state_tracker::serial)
        .def_property_readonly("displacements", &state_tracker::displacements)
        .def("packages_changed_since", &state_tracker::packages_changed_since)
        .def("mute", &state_tracker::mute)
        .def("opaque_objects", &state_tracker::opaque_objects)
        .def("carry", &state_tracker::carry)
        .def("disown", &state_tracker::disown)
        .def("take_as_added", &state_tracker::take_as_added)
        .def("set_aside", &state_tracker::set_aside)
        .def("path_of", &state_tracker::path_of)
        .def("displaced", &state_tracker::displaced)
        .def("had", &state_tracker::had);
    module.def("cache_entries", cache_entries);
    module.def("clearings_of", [](py::handle cache) { return clearings_of(cache.ptr()); });
    module.def("is_native_iterator",
               [](py::handle object) { return is_native_iterator(Py_TYPE(object.ptr())); });
    module.def("swap_cached_function", swap_cached_function);
    module.def("around", around);
    module.def("set_attribute_dict", set_attribute_dict);
}

} // namespace xspawn::python
