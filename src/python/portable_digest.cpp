#include "python/portable_digest.hpp"

#include "os/mapping.hpp"
#include "os/process.hpp"
#include "python/plain_walk.hpp"
#include "python/state_digest.hpp"

#include <datetime.h>

namespace xspawn::python {
namespace {

constexpr int deepest_nest = 400;
// The members of a set are not numbered, so only this limit ends a cycle among them.
constexpr int deepest_in_set = 6;

// Such an array shows a file, a SharedMemory or a RawArray, which a fork would share.
bool is_array_over_writable_mapping(PyObject* object) {
    PyTypeObject* array_type = base_named(Py_TYPE(object), "numpy.ndarray");
    if (array_type == nullptr) {
        return false;
    }
    // The class's own descriptor runs no code of a subclass.
    const py::object base_of =
        py::handle(reinterpret_cast<PyObject*>(array_type)).attr("base").attr("__get__");
    auto memory = py::reinterpret_borrow<py::object>(object);
    while (PyObject_TypeCheck(memory.ptr(), array_type)) {
        memory = base_of(memory);
    }
    if (PyMemoryView_Check(memory.ptr())) {
        memory = memory.attr("obj");
    }
    PyTypeObject* type = Py_TYPE(memory.ptr());
    Py_buffer view{};
    const bool is_mapping = derives_from(type, "mmap.mmap") || derives_from(type, "_ctypes._CData");
    if (!is_mapping || PyObject_GetBuffer(memory.ptr(), &view, PyBUF_WRITABLE) != 0) {
        PyErr_Clear();
        return false;
    }
    PyBuffer_Release(&view);
    return true;
}

// Whether it is a lambda, or was defined inside another function.
bool is_unnamed(PyObject* function) {
    PyObject* name = reinterpret_cast<PyFunctionObject*>(function)->func_qualname;
    return PyUnicode_FindChar(name, '<', 0, PyUnicode_GET_LENGTH(name), 1) >= 0;
}

template <class Value>
std::string_view bytes_of(const Value& value) {
    return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

} // namespace

PyObject* function_wrapped_by(PyObject* wrapper) {
    PyObject* wrapped = PyType_Check(wrapper) ? nullptr : wrapped_by(wrapper);
    return wrapped != nullptr && PyFunction_Check(wrapped) ? wrapped : nullptr;
}

portable_digests::portable_digests(state_policy& policy, py::handle own_module, py::handle versions,
                                   std::set<int> descriptors)
    : m_policy(policy), m_own_module(own_module), m_versions(versions),
      m_descriptors(std::move(descriptors)) {}

bool portable_digests::is_local(PyObject* module_name) const {
    if (module_name == nullptr || !PyUnicode_CheckExact(module_name)) {
        return false;
    }
    return PyUnicode_Compare(module_name, m_own_module.ptr()) == 0 ||
           PyDict_GetItem(m_versions.ptr(), module_name) != nullptr;
}

void portable_digests::begin() {
    m_result = {};
    m_count = 0;
    m_effort = 0;
}

portable_digests::result portable_digests::end() {
    mix(0);
    m_digests.push_back(m_result.digest);
    return m_result;
}

portable_digests::result portable_digests::of(PyObject* value) {
    begin();
    note_if_descriptor(value);
    see(value);
    return end();
}

portable_digests::result portable_digests::of_name(PyObject* function) {
    const auto* fields = reinterpret_cast<PyFunctionObject*>(function);
    begin();
    mix_if_met(function);
    mix_name(fields->func_module, fields->func_qualname);
    if (is_unnamed(function)) {
        mix(reinterpret_cast<PyCodeObject*>(fields->func_code)->co_firstlineno);
    }
    return end();
}

portable_digests::result portable_digests::of_shape(PyObject* object,
                                                    const std::vector<held>& entries) {
    begin();
    mix_bytes("shape");
    mix_class(Py_TYPE(object));
    for (const held& entry : entries) {
        see(entry.key);
    }
    return end();
}

void portable_digests::mix(std::uint64_t word) {
    m_result.digest = mixed(m_result.digest, word);
}

// Python's own hash of a string will not do, since ipykernel has another seed than its workers.
void portable_digests::mix_bytes(std::string_view bytes) {
    mix(std::hash<std::string_view>{}(bytes));
}

void portable_digests::mix_text(PyObject* text) {
    if (text != nullptr && PyUnicode_Check(text)) {
        const auto size = PyUnicode_GET_LENGTH(text) * PyUnicode_KIND(text);
        mix_bytes({static_cast<const char*>(PyUnicode_DATA(text)), static_cast<std::size_t>(size)});
    }
}

void portable_digests::mix_number(PyObject* number) {
    int overflow = 0;
    const long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
    mix(value);
    if (overflow != 0) {
        mix(PyLong_Type.tp_hash(number));
    }
    if (os::is_address(value)) {
        m_result.is_bound_to_process = true;
    }
}

void portable_digests::note_if_descriptor(PyObject* value) {
    int overflow = 0;
    const long number = PyLong_CheckExact(value) ? PyLong_AsLongAndOverflow(value, &overflow) : -1;
    if (std::in_range<int>(number) && m_descriptors.contains(static_cast<int>(number))) {
        m_result.is_bound_to_process = true;
    }
}

void portable_digests::mix_name(PyObject* module_name, PyObject* qualified_name) {
    mix_text(module_name);
    mix_text(qualified_name);
    if (is_local(module_name) && PyUnicode_Compare(module_name, m_own_module.ptr()) != 0) {
        mix_text(PyDict_GetItem(m_versions.ptr(), module_name));
    }
}

void portable_digests::mix_class(PyTypeObject* type) {
    if (PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) {
        mix_name(module_of_class(type), reinterpret_cast<PyHeapTypeObject*>(type)->ht_qualname);
    } else {
        mix_bytes(type->tp_name);
    }
}

// A lambda or an inner function has no name to be found by, so its defaults and closure count too.
void portable_digests::mix_function(PyObject* function) {
    const auto* fields = reinterpret_cast<PyFunctionObject*>(function);
    mix_name(fields->func_module, fields->func_qualname);
    if (is_unnamed(function) && is_local(fields->func_module) && !mix_if_met(function)) {
        mix(reinterpret_cast<PyCodeObject*>(fields->func_code)->co_firstlineno);
        mix_content(access::slot, function);
    }
}

// These are the immutable native values that `is_atom` knows, such as dates and numpy's numbers.
void portable_digests::mix_native_value(PyObject* value) {
    PyTypeObject* type = Py_TYPE(value);
    Py_buffer view{};
    if (derives_from(type, "datetime.datetime")) {
        mix_bytes(bytes_of(reinterpret_cast<PyDateTime_DateTime*>(value)->data));
    } else if (derives_from(type, "datetime.time")) {
        mix_bytes(bytes_of(reinterpret_cast<PyDateTime_Time*>(value)->data));
    } else if (PyObject_GetBuffer(value, &view, PyBUF_SIMPLE) == 0) {
        mix_bytes({static_cast<const char*>(view.buf), static_cast<std::size_t>(view.len)});
        PyBuffer_Release(&view);
    } else if (PyErr_Clear(); PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE)) {
        mix_text(py::repr(value).ptr());
    }
}

// An opaque object is sent in any case, unless it is a small array, a read-only or a shared one.
void portable_digests::mix_memory(PyObject* object) {
    if (is_native_iterator(Py_TYPE(object))) {
        return;
    }
    if (is_array_over_writable_mapping(object)) {
        mix(os::own_pid());
        return;
    }
    if (const auto digest = digest_of_memory(object)) {
        mix(*digest);
        return;
    }
    const bool is_array = std::string_view(Py_TYPE(object)->tp_name) == "numpy.ndarray";
    // An array with a base may be over a mapped file, which must not be read.
    if (!is_array || !py::handle(object).attr("base").is_none()) {
        return;
    }
    Py_buffer view{};
    if (PyObject_GetBuffer(object, &view, PyBUF_ANY_CONTIGUOUS) != 0) {
        PyErr_Clear();
        return;
    }
    if (view.readonly != 0) {
        mix_bytes({static_cast<const char*>(view.buf), static_cast<std::size_t>(view.len)});
    }
    PyBuffer_Release(&view);
}

// A set has another order in each process, so its members' digests are added up.
void portable_digests::mix_set(PyObject* set) {
    std::vector<held> members;
    read_content(access::members, set, members);
    const std::uint64_t before = m_result.digest;
    const bool was_in_set = std::exchange(m_is_in_set, true);
    const int depth = std::exchange(m_depth, std::max(m_depth, deepest_nest - deepest_in_set));
    std::uint64_t sum = 0;
    for (const held& member : members) {
        m_result.digest = 0;
        see(member.value);
        sum += mixed(m_result.digest, 0);
    }
    m_depth = depth;
    m_is_in_set = was_in_set;
    m_result.digest = mixed(before, sum);
}

void portable_digests::mix_content(access how, PyObject* container) {
    std::vector<held> content;
    read_content(how, container, content);
    mix(content.size());
    for (const auto& [key, value] : content) {
        if (how == access::attribute && m_policy.is_bookkeeping(key)) {
            continue;
        }
        if (key != nullptr) {
            see(key);
            // Among a list's members, a descriptor's number is far more likely to be data.
            note_if_descriptor(value);
        }
        see(value);
    }
}

bool portable_digests::mix_if_met(PyObject* object) {
    if (const auto known = m_met.find(object); known != m_met.end()) {
        const auto [value, number] = known->second;
        mix(value < m_digests.size() ? m_digests[value] : 0);
        mix(number);
        return true;
    }
    if (!m_is_in_set) {
        m_met.emplace(object, first_meeting{m_digests.size(), m_count++});
    }
    return false;
}

void portable_digests::see(PyObject* value) {
    mix_class(Py_TYPE(value));
    if (PyUnicode_Check(value)) {
        mix_text(value);
    } else if (PyBytes_Check(value)) {
        mix_bytes({PyBytes_AS_STRING(value), static_cast<std::size_t>(Py_SIZE(value))});
    } else if (PyLong_Check(value)) {
        mix_number(value);
    } else if (PyFloat_Check(value)) {
        mix(std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(value)));
    } else if (PyType_Check(value)) {
        mix_class(reinterpret_cast<PyTypeObject*>(value));
    } else if (PyModule_Check(value)) {
        mix_text(PyDict_GetItemString(PyModule_GetDict(value), "__name__"));
    } else if (is_atom(value)) {
        mix_native_value(value);
    } else if (m_depth < deepest_nest && m_effort < most_entries_local) {
        ++m_depth;
        enter(value);
        --m_depth;
    }
}

void portable_digests::enter(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    const auto treatment = m_policy.treat(type);
    const bool is_frozen = PyTuple_Check(object) || PyFrozenSet_Check(object);
    m_effort += is_frozen ? 1 : std::min(size_of(object), widest_local) + 1;
    if (PyFunction_Check(object)) {
        mix_function(object);
    } else if (PyObject* wrapped = function_wrapped_by(object)) {
        mix_function(wrapped);
    } else if (m_policy.is_shared(type)) {
        mix(os::own_pid()); // No other import can make the same lock, queue or shared memory.
    } else if (derives_from(type, "_thread._local")) {
        m_result.is_bound_to_process = true; // The thread that answers a worker could not read it.
    } else if (treatment == state_policy::treatment::opaque) {
        mix_memory(object);
    } else if (derives_from(type, "re.Pattern")) {
        mix_content(access::slot, object);
    } else if (treatment != state_policy::treatment::enter || is_namespace(object) ||
               (!is_frozen && (size_of(object) > widest_local || mix_if_met(object)))) {
        return;
    } else if (PyCell_Check(object)) {
        mix_content(access::variable, object);
    } else {
        enter_instance(object);
    }
}

void portable_digests::enter_instance(PyObject* object) {
    if (PyDict_Check(object)) {
        mix_content(access::item, object);
    } else if (Py_IS_TYPE(object, &PyDictProxy_Type)) {
        see(first_referent(object));
    } else if (PyAnySet_Check(object)) {
        mix_set(object);
    } else if (PyList_Check(object) || PyTuple_Check(object) || is_deque(object)) {
        mix_content(access::members, object);
    } else if (derives_from(Py_TYPE(object), "datetime.datetime")) {
        mix_native_value(object); // pandas' Timestamp is such a subclass.
    }
    if (PyObject* attributes = attributes_of(object)) {
        mix_content(access::attribute, attributes);
    }
    if (!PyTuple_Check(object)) {
        mix_content(access::slot, object);
    }
}

} // namespace xspawn::python
