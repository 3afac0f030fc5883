#include "python/bindings.hpp"

#include <system_error>

namespace xspawn::python {

std::string to_bytes(py::handle text) {
    PyObject* encoded = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape");
    if (encoded == nullptr) {
        PyErr_Clear();
        encoded = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace");
    }
    if (encoded == nullptr) {
        throw py::error_already_set();
    }
    return py::reinterpret_steal<py::bytes>(encoded);
}

py::str to_text(std::string_view bytes) {
    return py::reinterpret_steal<py::str>(PyUnicode_DecodeUTF8(
        bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "surrogateescape"));
}

nlohmann::json to_json(py::handle value) {
    if (value.is_none()) {
        return nullptr;
    }
    if (py::isinstance<py::bool_>(value)) {
        return value.cast<bool>();
    }
    if (py::isinstance<py::int_>(value)) {
        int overflow = 0; // JSON's readers make floats of such numbers too.
        const std::int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
        return overflow == 0
                   ? json(number)
                   : json(py::float_(py::reinterpret_borrow<py::object>(value)).cast<double>());
    }
    if (py::isinstance<py::float_>(value)) {
        return value.cast<double>();
    }
    if (py::isinstance<py::str>(value)) {
        return to_bytes(value);
    }
    if (py::isinstance<py::dict>(value)) {
        auto fields = nlohmann::json::object();
        for (const auto& [key, item] : value.cast<py::dict>()) {
            fields[to_bytes(key)] = to_json(item);
        }
        return fields;
    }
    auto items = nlohmann::json::array();
    for (const auto& item : value) {
        items.push_back(to_json(item));
    }
    return items;
}

py::object from_json(const nlohmann::json& value) {
    if (value.is_boolean()) {
        return py::bool_(value.get<bool>());
    }
    if (value.is_number_integer()) {
        return py::int_(value.get<std::int64_t>());
    }
    if (value.is_number()) {
        return py::float_(value.get<double>());
    }
    if (value.is_string()) {
        return to_text(value.get_ref<const std::string&>());
    }
    if (value.is_object()) {
        py::dict fields;
        for (const auto& [key, item] : value.items()) {
            fields[to_text(key)] = from_json(item);
        }
        return fields;
    }
    if (value.is_array()) {
        py::list items;
        for (const auto& item : value) {
            items.append(from_json(item));
        }
        return items;
    }
    return py::none();
}

buffer_view::buffer_view(py::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &m_buffer, PyBUF_ANY_CONTIGUOUS) != 0) {
        throw py::error_already_set();
    }
}

} // namespace xspawn::python

PYBIND11_MODULE(_core, module) { // NOLINT
    using namespace xspawn::python;
    module.attr("VERSION") = XSPAWN_VERSION;
    py::register_local_exception_translator([](std::exception_ptr thrown) { // NOLINT
        try {
            std::rethrow_exception(std::move(thrown));
        } catch (const std::system_error& error) {
            PyErr_SetObject(PyExc_OSError,
                            py::make_tuple(error.code().default_error_condition().value(),
                                           to_text(error.what()))
                                .ptr());
        }
    });
    bind_aliases(module);
    bind_deep_call(module);
    bind_extract(module);
    bind_fingerprint(module);
    bind_forks(module);
    bind_frames(module);
    bind_items(module);
    bind_maps(module);
    bind_os(module);
    bind_ranks_and_jobs(module);
    bind_relay(module);
    bind_set_layout(module);
    bind_state(module);
    bind_outline(module);
    bind_module_globals(module);
    bind_workers(module);
}
