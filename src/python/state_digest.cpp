#include "python/state_digest.hpp"

#include "python/state_holders.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <unordered_map>

namespace xspawn::python {
namespace {

// Beyond these sizes a value is known by its address and its size, and is not read.
constexpr Py_ssize_t longest_text = 1 << 16;
constexpr Py_ssize_t longest_tuple = 1000;
constexpr Py_ssize_t largest_buffer = 1 << 16;
constexpr int deepest_tuple = 4;
constexpr Py_ssize_t longest_key = 256;

std::uint64_t mix(std::uint64_t digest, std::uint64_t word) {
    const std::uint64_t mixed = (std::rotl(digest, 29) ^ word) * 0x9E3779B97F4A7C15ULL;
    return mixed ^ (mixed >> 32);
}

std::uint64_t mix(std::uint64_t digest, const void* address) {
    return mix(digest, reinterpret_cast<std::uintptr_t>(address));
}

std::uint64_t mix_bytes(std::uint64_t digest, const void* start, std::size_t size) {
    return mix(digest, std::hash<std::string_view>{}({static_cast<const char*>(start), size}));
}

std::uint64_t mix_fields(std::uint64_t digest, PyObject* object) {
    const auto* fields = reinterpret_cast<const char*>(object) + sizeof(PyObject);
    return mix_bytes(digest, fields, Py_TYPE(object)->tp_basicsize - sizeof(PyObject));
}

// These immutable native types keep their value in their own fields.
bool has_value_in_fields(PyTypeObject* type) {
    constexpr std::array names{
        "complex",      "range",      "datetime.date",    "datetime.time",   "datetime.timedelta",
        "numpy.number", "numpy.bool", "numpy.datetime64", "decimal.Decimal",
    };
    if (type->tp_dictoffset != 0 || type->tp_weaklistoffset != 0) {
        return false;
    }
    const auto find = [&] {
        return std::ranges::any_of(names, [&](auto name) { return derives_from(type, name); });
    };
    if (PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) {
        return find();
    }
    // A static class is never freed, so its answer can be kept.
    static auto* answers = new std::unordered_map<PyTypeObject*, bool>;
    const auto known = answers->find(type);
    return known != answers->end() ? known->second : answers->emplace(type, find()).first->second;
}

bool is_method_like(PyObject* value) {
    return PyMethod_Check(value) || Py_IS_TYPE(value, &PyProperty_Type) ||
           Py_IS_TYPE(value, &PyClassMethod_Type) || Py_IS_TYPE(value, &PyStaticMethod_Type);
}

std::uint64_t digest_at(PyObject* value, int depth) {
    PyTypeObject* type = Py_TYPE(value);
    const std::uint64_t of_type = mix(0, type);
    if (type == &PyUnicode_Type || type == &PyBytes_Type) {
        const auto size = type == &PyBytes_Type ? Py_SIZE(value) : PyUnicode_GET_LENGTH(value);
        return size <= longest_text ? mix(of_type, type->tp_hash(value))
                                    : mix(mix(of_type, value), size);
    }
    if (type == &PyFunction_Type) {
        // No assignment can change these, and the tracker compares all else that a function has.
        PyObject* closure = PyFunction_GET_CLOSURE(value);
        const std::uint64_t of_scope = mix(mix(of_type, value), PyFunction_GET_GLOBALS(value));
        return closure != nullptr ? mix(mix(of_scope, closure), Py_SIZE(closure)) : of_scope;
    }
    if (type == &PyLong_Type) {
        int overflow = 0;
        const auto number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow == 0 ? mix(of_type, number) : mix(of_type + 1, type->tp_hash(value));
    }
    if (type == &PyFloat_Type) {
        return mix(of_type, std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(value)));
    }
    if (value == Py_None || (type->tp_dictoffset != 0 && PyModule_Check(value))) {
        return mix(0, value); // A lazy module changes its class when it is first used.
    }
    if (PyTuple_Check(value) && depth < deepest_tuple && Py_SIZE(value) <= longest_tuple) {
        std::uint64_t digest = of_type;
        for (PyObject* item : std::span(PySequence_Fast_ITEMS(value), Py_SIZE(value))) {
            digest = mix(digest, digest_at(item, depth + 1));
        }
        return digest;
    }
    const bool is_frozen = type == &PyFrozenSet_Type && PySet_GET_SIZE(value) <= longest_tuple;
    if ((is_frozen || is_method_like(value)) && depth < deepest_tuple) {
        std::vector<held> content;
        read_content(is_frozen ? access::members : access::slot, value, content);
        std::uint64_t digest = of_type;
        for (const auto& entry : content) {
            digest = mix(digest, digest_at(entry.value, depth + 1));
        }
        return digest;
    }
    const std::uint64_t of_address = mix(of_type, value);
    if (!PyType_IS_GC(type) && has_value_in_fields(type)) {
        return mix_fields(of_address, value);
    }
    return of_address;
}

// An iterator has its position in its own fields, or in the numbers and iterators that it holds.
std::uint64_t digest_of_iterator(PyObject* iterator, int depth) {
    std::uint64_t digest = mix_fields(0, iterator);
    for (PyObject* referent : referents_of(iterator, Py_TYPE(iterator))) {
        const bool is_inner = depth < deepest_tuple && is_native_iterator(Py_TYPE(referent));
        digest = mix(digest,
                     is_inner ? digest_of_iterator(referent, depth + 1) : digest_at(referent, 0));
    }
    return digest;
}

bool is_plain_key_at(PyObject* key, int depth) {
    if (PyUnicode_CheckExact(key)) {
        return PyUnicode_GET_LENGTH(key) <= longest_key;
    }
    if (PyBytes_CheckExact(key)) {
        return Py_SIZE(key) <= longest_key;
    }
    if (PyTuple_CheckExact(key)) {
        const std::span items(PySequence_Fast_ITEMS(key), Py_SIZE(key));
        return depth < deepest_tuple && Py_SIZE(key) <= longest_key &&
               std::ranges::all_of(
                   items, [&](PyObject* item) { return is_plain_key_at(item, depth + 1); });
    }
    return key == Py_None || PyBool_Check(key) || PyLong_CheckExact(key) || PyFloat_CheckExact(key);
}

} // namespace

std::uint64_t digest_of(PyObject* value) {
    return digest_at(value, 0);
}

std::uint64_t digest_of_dicts(PyObject* function) {
    const auto* fields = reinterpret_cast<PyFunctionObject*>(function);
    std::uint64_t digest = 0;
    for (PyObject* dict : {fields->func_kwdefaults, fields->func_dict}) {
        held entry{};
        Py_ssize_t at = 0;
        while (dict != nullptr && PyDict_Next(dict, &at, &entry.key, &entry.value) != 0) {
            digest = mix(mix(digest, entry.key), digest_of(entry.value));
        }
    }
    return digest;
}

std::uint64_t digest_of_names(PyObject* function) {
    const auto* fields = reinterpret_cast<PyFunctionObject*>(function);
    return mix(mix(mix(0, fields->func_name), fields->func_qualname), fields->func_module);
}

bool is_atom(PyObject* value) {
    PyTypeObject* type = Py_TYPE(value);
    if (value == Py_None || type == &PyUnicode_Type || type == &PyLong_Type ||
        type == &PyBool_Type || type == &PyFloat_Type || type == &PyBytes_Type) {
        return true;
    }
    return !PyType_IS_GC(type) && has_value_in_fields(type);
}

bool is_plain_key(PyObject* key) {
    return is_plain_key_at(key, 0);
}

std::optional<std::uint64_t> digest_of_memory(PyObject* object) {
    const std::string_view name = Py_TYPE(object)->tp_name;
    if (is_native_iterator(Py_TYPE(object))) {
        return digest_of_iterator(object, 0);
    }
    if (name == "_queue.SimpleQueue") {
        const bool is_empty = py::handle(object).attr("empty")().cast<bool>();
        return is_empty ? std::optional<std::uint64_t>(0) : std::nullopt;
    }
    // Only these exact types are known to hand out their buffer without any other effect.
    if (name != "numpy.ndarray" && name != "bytearray" && name != "array.array") {
        return std::nullopt;
    }
    Py_buffer view{};
    if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) != 0) {
        PyErr_Clear();
        return std::nullopt;
    }
    const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
    const std::string_view format = view.format != nullptr ? view.format : "";
    if (view.len > largest_buffer || format.find('O') != std::string_view::npos) {
        return std::nullopt;
    }
    if (name == "numpy.ndarray") {
        // An array with a base may be over a mapped file, which can end before the array does.
        const auto base = py::handle(object).attr("base");
        if (!base.is_none() && !Py_IS_TYPE(base.ptr(), Py_TYPE(object))) {
            return std::nullopt;
        }
        if (!base.is_none() && !base.attr("base").is_none()) {
            return std::nullopt;
        }
    }
    std::string bytes(view.len, '\0');
    if (PyBuffer_ToContiguous(bytes.data(), &view, view.len, 'A') != 0) {
        throw py::error_already_set();
    }
    const std::uint64_t of_shape =
        mix_bytes(view.readonly, view.shape, view.ndim * sizeof(Py_ssize_t));
    return mix_bytes(mix_bytes(of_shape, format.data(), format.size()), bytes.data(), bytes.size());
}

} // namespace xspawn::python
