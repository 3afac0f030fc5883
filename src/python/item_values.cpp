#include "python/item_values.hpp"

#include <marshal.h>

#include <cstring>
#include <filesystem>

namespace xspawn::python {
namespace {

using jobs::payload_kind;

// Version 2 of marshal writes equal values alike. Version 4 keeps shared parts shared.
constexpr int canonical_version = 2;
constexpr int sharing_version = 4;
constexpr int most_parts = 256;

template <class Number>
void write_number(payload_kind kind, Number number, std::string& payload) {
    payload.resize(1 + sizeof number);
    payload[0] = static_cast<char>(kind);
    std::memcpy(&payload[1], &number, sizeof number);
}

template <class Number>
Number read_number(std::string_view payload) {
    Number number{};
    payload.copy(reinterpret_cast<char*>(&number), sizeof number, 1);
    return number;
}

// Tells whether the value is plain, and passes each string in it to `on_text`.
template <class OnText>
bool walk_plain(PyObject* value, int& budget, const OnText& on_text) {
    if (--budget < 0) {
        return false;
    }
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        const std::span parts(PySequence_Fast_ITEMS(value),
                              static_cast<std::size_t>(Py_SIZE(value)));
        return std::ranges::all_of(
            parts, [&](PyObject* part) { return walk_plain(part, budget, on_text); });
    }
    if (PyDict_CheckExact(value)) {
        PyObject* key = nullptr;
        PyObject* part = nullptr;
        for (Py_ssize_t at = 0; PyDict_Next(value, &at, &key, &part) != 0;) {
            if (!walk_plain(key, budget, on_text) || !walk_plain(part, budget, on_text)) {
                return false;
            }
        }
        return true;
    }
    if (PyUnicode_CheckExact(value) || PyBytes_CheckExact(value)) {
        constexpr Py_ssize_t longest = Py_ssize_t{1} << 28U; // marshal's sizes have 31 bits.
        on_text(value);
        return PyObject_Size(value) < longest;
    }
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
           PyFloat_CheckExact(value);
}

void marshal(py::handle value, int version, std::string& payload) {
    const auto written =
        py::reinterpret_steal<py::bytes>(PyMarshal_WriteObjectToString(value.ptr(), version));
    if (!written) {
        throw py::error_already_set();
    }
    payload.assign(1, static_cast<char>(payload_kind::plain));
    payload += std::string_view(written);
}

// Returns the path that pandas and many other libraries would open for this text.
std::string as_libraries_read(std::string_view text) {
    const bool is_url = text.starts_with("file://");
    if (!is_url && !text.starts_with('~')) {
        return std::string(text);
    }
    const auto os = py::module_::import("os");
    try {
        auto path = os.attr("fsdecode")(py::bytes(text.data(), text.size()));
        if (is_url) {
            path = py::module_::import("urllib.parse").attr("urlsplit")(path).attr("path");
            path = py::module_::import("urllib.request").attr("url2pathname")(path);
        } else {
            path = os.attr("path").attr("expanduser")(path);
        }
        return os.attr("fsencode")(path).cast<std::string>();
    } catch (const py::error_already_set& raised) {
        if (!raised.matches(PyExc_ValueError) && !raised.matches(PyExc_OSError)) {
            throw;
        }
        return std::string(text);
    }
}

std::string stamp_of_exactly(std::string_view path) try {
    namespace fs = std::filesystem;
    std::error_code error;
    const auto size = fs::file_size(path, error); // It fails for all but regular files.
    if (error) {
        return {};
    }
    const auto time = fs::last_write_time(path, error).time_since_epoch().count();
    return std::to_string(size) + " " + std::to_string(static_cast<std::int64_t>(time));
} catch (const std::system_error&) {
    return {}; // On Windows, a path must be valid UTF-8.
}

} // namespace

bool pack_number(py::handle value, std::string& payload) {
    if (PyFloat_CheckExact(value.ptr())) {
        write_number(payload_kind::real, PyFloat_AS_DOUBLE(value.ptr()), payload);
        return true;
    }
    if (!PyLong_CheckExact(value.ptr())) {
        return false;
    }
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    write_number(payload_kind::integer, number, payload);
    return overflow == 0;
}

bool pack_plain(py::handle value, std::string& payload) {
    if (pack_number(value, payload)) {
        return true;
    }
    int budget = most_parts;
    if (!walk_plain(value.ptr(), budget, [](PyObject* /*text*/) {})) {
        return false;
    }
    const bool is_atom = budget == most_parts - 1;
    marshal(value, is_atom ? canonical_version : sharing_version, payload);
    return true;
}

py::object unpack_plain(std::string_view payload) {
    PyObject* value = nullptr;
    switch (static_cast<payload_kind>(payload.front())) {
    case payload_kind::integer:
        value = PyLong_FromLongLong(read_number<std::int64_t>(payload));
        break;
    case payload_kind::real:
        value = PyFloat_FromDouble(read_number<double>(payload));
        break;
    case payload_kind::plain:
        value = PyMarshal_ReadObjectFromString(&payload[1], std::ssize(payload) - 1);
        break;
    default:
        return {};
    }
    if (value == nullptr) {
        throw py::error_already_set();
    }
    return py::reinterpret_steal<py::object>(value);
}

bool identify_plain(py::handle value, std::string& identity) {
    constexpr Py_ssize_t longest_path = 4096;
    if (pack_number(value, identity)) {
        return true;
    }
    std::vector<PyObject*> texts;
    int budget = most_parts;
    if (!walk_plain(value.ptr(), budget, [&](PyObject* text) { texts.push_back(text); })) {
        return false;
    }
    marshal(value, canonical_version, identity);
    for (PyObject* text : texts) {
        if (PyObject_Size(text) < longest_path) {
            identity +=
                file_stamp(PyBytes_Check(text) ? py::cast<std::string>(text) : to_bytes(text));
        }
        identity += ';';
    }
    return true;
}

std::string file_stamp(std::string_view path) {
    if (path.find('\0') != path.npos) {
        return {};
    }
    auto stamp = stamp_of_exactly(path);
    if (const auto meant = as_libraries_read(path); meant != path) {
        stamp += stamp_of_exactly(meant);
    }
    return stamp;
}

record_batch::record_batch(std::string bytes)
    : m_bytes(std::move(bytes)), m_records(jobs::split_records(m_bytes)) {}

} // namespace xspawn::python
