#include "python/dict_watch.hpp"

#include <unordered_set>

namespace xspawn::python {

#if PY_VERSION_HEX >= 0x030C0000
namespace {

std::unordered_set<PyObject*>& changed_dicts() {
    static auto* changed = new std::unordered_set<PyObject*>; // Dicts change until the very end.
    return *changed;
}

int watcher() {
    static const int id =
        PyDict_AddWatcher([](PyDict_WatchEvent, PyObject* dict, PyObject*, PyObject*) {
            changed_dicts().insert(dict);
            return 0;
        });
    return id;
}

} // namespace

void watch(PyObject* dict, bool begins) {
    if ((begins ? PyDict_Watch(watcher(), dict) : PyDict_Unwatch(watcher(), dict)) != 0) {
        throw py::error_already_set();
    }
}

std::uint64_t version_of(PyObject* /*dict*/) {
    return 0;
}

std::vector<PyObject*> take_changed_dicts() {
    const auto changed = std::exchange(changed_dicts(), {});
    return {changed.begin(), changed.end()};
}
#else
void watch(PyObject* /*dict*/, bool /*begins*/) {}

std::uint64_t version_of(PyObject* dict) {
    return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
}

std::vector<PyObject*> take_changed_dicts() {
    return {};
}
#endif

} // namespace xspawn::python
