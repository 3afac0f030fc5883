// Searches through sys.modules and the modules' globals, for Python.
//
// These searches only read. A loop in Python would write to the reference count of each global, and
// in a fork each page that is written has to be copied.

#include "python/bindings.hpp"
#include "python/state_policy.hpp"

#include <algorithm>

namespace xspawn::python {
namespace {

// A module's name, and the name and the address of one of its globals.
struct global {
    py::object module;
    py::object name;
    std::uintptr_t address = 0;
};

std::uintptr_t address_of(const PyObject* object) {
    return reinterpret_cast<std::uintptr_t>(object);
}

// Adds the globals of one entry of sys.modules whose values pass a test, which runs no Python code.
template <typename Test>
void search(PyObject* module_name, PyObject* module, const Test& test, std::vector<global>& found) {
    if (module == nullptr || !PyModule_Check(module) || !PyUnicode_CheckExact(module_name)) {
        return;
    }
    PyObject* names = PyModule_GetDict(module);
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; names != nullptr && PyDict_Next(names, &at, &name, &value) != 0;) {
        if (test(value) && PyUnicode_CheckExact(name)) {
            found.push_back({py::reinterpret_borrow<py::object>(module_name),
                             py::reinterpret_borrow<py::object>(name), address_of(value)});
        }
    }
}

// Searches the named modules in their order, or else all modules.
template <typename Test>
py::list globals_where(const std::optional<std::vector<py::str>>& modules, const Test& test) {
    std::vector<global> found;
    PyObject* all = PyImport_GetModuleDict();
    if (modules) {
        for (const py::str& name : *modules) {
            search(name.ptr(), PyDict_GetItem(all, name.ptr()), test, found);
        }
    } else {
        PyObject* name = nullptr;
        PyObject* module = nullptr;
        for (Py_ssize_t at = 0; PyDict_Next(all, &at, &name, &module) != 0;) {
            search(name, module, test, found);
        }
    }
    // Making a tuple may run the collector, so it waits until the dicts have been read.
    py::list listed;
    for (const global& each : found) {
        listed.append(py::make_tuple(each.module, each.name, each.address));
    }
    return listed;
}

py::list globals_at(std::vector<std::uintptr_t> addresses,
                    const std::optional<std::vector<py::str>>& modules) {
    std::ranges::sort(addresses);
    return globals_where(modules, [&](const PyObject* value) {
        return std::ranges::binary_search(addresses, address_of(value));
    });
}

py::list globals_of_types(const std::vector<py::type>& types) {
    return globals_where(std::nullopt, [&](PyObject* value) {
        return std::ranges::any_of(types, [&](const py::type& type) {
            return Py_IS_TYPE(value, reinterpret_cast<PyTypeObject*>(type.ptr()));
        });
    });
}

py::list globals_of(const py::str& module) {
    return globals_where(std::vector{module}, [](const PyObject*) { return true; });
}

// The names in sys.modules that `known` lacks, or for which it has another address, except those in
// the ignored packages.
py::list rebound_modules(const py::dict& known, const std::vector<std::string>& ignored) {
    const auto is_ignored = [&](PyObject* name) {
        const std::string_view text = text_of(name);
        return std::ranges::find(ignored, text.substr(0, text.find('.'))) != ignored.end();
    };
    py::list names;
    PyObject* name = nullptr;
    PyObject* module = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(PyImport_GetModuleDict(), &at, &name, &module) != 0;) {
        if (!PyUnicode_CheckExact(name) || (!ignored.empty() && is_ignored(name))) {
            continue;
        }
        PyObject* address = PyDict_GetItem(known.ptr(), name);
        if (address == nullptr || PyLong_AsVoidPtr(address) != module) {
            names.append(py::handle(name));
        }
    }
    return names;
}

} // namespace

void bind_module_globals(py::module_& module) {
    module.def("globals_at", globals_at);
    module.def("globals_of_types", globals_of_types);
    module.def("globals_of", globals_of);
    module.def("rebound_modules", rebound_modules, py::arg("known"),
               py::arg("ignored") = std::vector<std::string>());
}

} // namespace xspawn::python
