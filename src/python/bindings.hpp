// The xspawn._core module, in parts, and the conversions that they share.
// Its Python interface is written out in xspawn/_core.pyi.
#pragma once

#include <nlohmann/json.hpp>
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

// The bytes of an object with a contiguous buffer. Needs Python's lock to be made and destroyed.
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

void bind_aliases(py::module_& module);
void bind_extract(py::module_& module);
void bind_launch(py::module_& module);
void bind_relay(py::module_& module);
void bind_supervise(py::module_& module);

} // namespace xspawn::python
