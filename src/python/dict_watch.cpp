#include "python/dict_watch.hpp"

namespace xspawn::python {

#if PY_VERSION_HEX >= 0x030C0000
namespace {

dict_listener* current_listener = nullptr;

int tell_listener(PyDict_WatchEvent event, PyObject* dict, PyObject* key, PyObject* /*value*/) {
    if (current_listener != nullptr) {
        const bool loses_value = event == PyDict_EVENT_MODIFIED || event == PyDict_EVENT_DELETED;
        current_listener->on_dict_event(dict, loses_value ? key : nullptr,
                                        event == PyDict_EVENT_DEALLOCATED);
    }
    return 0;
}

} // namespace

void listen_to_dicts(dict_listener* listener) {
    current_listener = listener;
}

void watch(PyObject* dict) {
    static const int watcher = PyDict_AddWatcher(tell_listener);
    if (PyDict_Watch(watcher, dict) != 0) {
        throw py::error_already_set();
    }
}

std::uint64_t version_of(PyObject* /*dict*/) {
    return 0;
}
#else
void listen_to_dicts(dict_listener* /*listener*/) {}

void watch(PyObject* /*dict*/) {}

std::uint64_t version_of(PyObject* dict) {
    return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
}
#endif

} // namespace xspawn::python
