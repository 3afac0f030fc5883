#include "python/cache_clearings.hpp"

#include <unordered_map>

namespace xspawn::python {
namespace {

struct clearings {
    py::weakref cache; // Its callback removes this entry when the cache is freed.
    std::uint64_t count = 0;
};

// This is never freed, since its references must not be dropped after the interpreter has ended.
std::unordered_map<PyObject*, clearings>& by_cache() {
    static auto* all = new std::unordered_map<PyObject*, clearings>;
    return *all;
}

PyCFunction original_clear = nullptr;

PyObject* count_and_clear(PyObject* cache, PyObject* no_arguments) {
    try {
        if (!by_cache().contains(cache)) {
            const py::cpp_function forget([cache](py::handle) { by_cache().erase(cache); });
            py::weakref reference(cache, forget);
            by_cache()[cache].cache = std::move(reference);
        }
        ++by_cache()[cache].count;
    } catch (const std::exception&) {
        return PyErr_NoMemory();
    }
    return original_clear(cache, no_arguments);
}

} // namespace

void count_cache_clearings() {
    if (original_clear != nullptr) {
        return;
    }
    const py::object cache_class = py::module_::import("_functools").attr("_lru_cache_wrapper");
    auto* type = reinterpret_cast<PyTypeObject*>(cache_class.ptr());
    const py::object method = cache_class.attr("cache_clear");
    // The copy keeps the method's name and docstring. A descriptor only points to its definition.
    static PyMethodDef counting = *reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
    original_clear = std::exchange(counting.ml_meth, count_and_clear);
    const auto descriptor = py::reinterpret_steal<py::object>(PyDescr_NewMethod(type, &counting));
    if (!descriptor || PyDict_SetItemString(type->tp_dict, "cache_clear", descriptor.ptr()) != 0) {
        throw py::error_already_set();
    }
    PyType_Modified(type);
}

std::uint64_t clearings_of(PyObject* cache) {
    const auto found = by_cache().find(cache);
    return found != by_cache().end() ? found->second.count : 0;
}

} // namespace xspawn::python
