// Learning that a dict has changed or has been freed, without holding it.
//
// From Python 3.12 on a dict reports both itself. Before that it has a version, which is polled.
// Every call needs the GIL.
#pragma once

#include "python/bindings.hpp"

namespace xspawn::python {

constexpr bool dicts_report = PY_VERSION_HEX >= 0x030C0000;

class dict_listener {
public:
    // This is called before the change, from inside the dict's own code. It must not throw, and
    // must not call Python. `key` is null unless the change replaces or removes that key's value.
    virtual void on_dict_event(PyObject* dict, PyObject* key, bool is_freed) noexcept = 0;

protected:
    ~dict_listener() = default;
};

// A process has one listener, which may be null. It also hears of an earlier listener's dicts.
void listen_to_dicts(dict_listener* listener);
void watch(PyObject* dict);
// This is zero where dicts report.
std::uint64_t version_of(PyObject* dict);

} // namespace xspawn::python
