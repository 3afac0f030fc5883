// The xspawn._core module, in parts, and the conversions that they share.
// Its Python interface is written out in xspawn/_core.pyi.
#pragma once

#include "base/messages.hpp"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace xspawn::python {

namespace py = pybind11;
using unlocked = py::call_guard<py::gil_scoped_release>;

// Text crosses as the file system's bytes, so that no path or message is refused.
std::string to_bytes(py::handle text);
py::str to_text(std::string_view bytes);
nlohmann::json to_json(py::handle value);
py::object from_json(const nlohmann::json& value);

// The bytes of an object with a contiguous buffer. Needs the GIL to be made and destroyed.
class buffer_view {
public:
    explicit buffer_view(py::handle object);
    buffer_view(const buffer_view&) = delete;
    buffer_view& operator=(const buffer_view&) = delete;
    ~buffer_view() { PyBuffer_Release(&m_buffer); }

    std::string_view bytes() const {
        return {static_cast<const char*>(m_buffer.buf), static_cast<std::size_t>(m_buffer.len)};
    }

private:
    Py_buffer m_buffer{};
};

// Calls `attempt` without the GIL, and runs Python's signal handlers between tries.
// Not with pybind11's guard: a daemon thread that wakes during shutdown is ended by unwinding,
// which a destructor that takes the lock would turn into an abort.
template <class Attempt>
bool patiently(Attempt attempt) {
    while (true) {
        PyThreadState* state = PyEval_SaveThread();
        auto result = os::transfer::closed;
        std::exception_ptr failure;
        try {
            result = attempt();
        } catch (const std::exception&) {
            failure = std::current_exception();
        }
        PyEval_RestoreThread(state);
        if (failure) {
            std::rethrow_exception(failure);
        }
        if (result != os::transfer::interrupted) {
            return result == os::transfer::done;
        }
        if (PyErr_CheckSignals() != 0) {
            throw py::error_already_set();
        }
    }
}

template <class Call>
void without_lock(Call call) {
    patiently([&] {
        call();
        return os::transfer::done;
    });
}

void bind_aliases(py::module_& module);
void bind_deep_call(py::module_& module);
void bind_extract(py::module_& module);
void bind_fingerprint(py::module_& module);
void bind_forks(py::module_& module);
void bind_frames(py::module_& module);
void bind_items(py::module_& module);
void bind_maps(py::module_& module);
void bind_module_globals(py::module_& module);
void bind_os(py::module_& module);
void bind_ranks_and_jobs(py::module_& module);
void bind_relay(py::module_& module);
void bind_set_layout(py::module_& module);
void bind_state(py::module_& module);
void bind_outline(py::module_& module);
void bind_workers(py::module_& module);

} // namespace xspawn::python
