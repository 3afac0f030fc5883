#include "python/state_holders.hpp"

#include <structmember.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <unordered_map>

namespace xspawn::python {
namespace {

// The names of slots are interned once and never freed, so that entries can borrow them.
PyObject* slot_name(const char* name) {
    static auto* names = new std::unordered_map<std::string_view, PyObject*>;
    if (const auto known = names->find(name); known != names->end()) {
        return known->second;
    }
    PyObject* text = PyUnicode_InternFromString(name);
    if (text == nullptr) {
        throw py::error_already_set();
    }
    names->emplace(PyUnicode_AsUTF8(text), text);
    return text;
}

void read_function_fields(PyObject* object, std::vector<held>& content) {
    static PyObject* const closure = slot_name("__closure__");
    static PyObject* const defaults = slot_name("__defaults__");
    static PyObject* const keyword_defaults = slot_name("__kwdefaults__");
    const auto* function = reinterpret_cast<PyFunctionObject*>(object);
    for (const held field :
         {held{closure, function->func_closure}, held{defaults, function->func_defaults},
          held{keyword_defaults, function->func_kwdefaults}}) {
        if (field.value != nullptr) {
            content.push_back(field);
        }
    }
}

void read_slots(PyObject* object, std::vector<held>& content) {
    static PyObject* const receiver = slot_name("__self__");
    if (PyFunction_Check(object)) {
        read_function_fields(object, content);
        return;
    }
    if (PyCFunction_Check(object)) {
        if (PyObject* self = reinterpret_cast<PyCFunctionObject*>(object)->m_self) {
            content.push_back({receiver, self});
        }
        return;
    }
    for (auto* type = Py_TYPE(object); type != nullptr; type = type->tp_base) {
        for (auto* member = type->tp_members; member != nullptr && member->name != nullptr;
             ++member) {
            // Native types list their __dict__ and their weak references among their members.
            const bool is_layout =
                member->offset == type->tp_dictoffset || member->offset == type->tp_weaklistoffset;
            if (is_layout || (member->type != T_OBJECT_EX && member->type != T_OBJECT)) {
                continue;
            }
            auto* place = reinterpret_cast<char*>(object) + member->offset;
            if (PyObject* value = *reinterpret_cast<PyObject**>(place)) {
                content.push_back({slot_name(member->name), value});
            }
        }
    }
    // A method-wrapper, such as a counter's __next__, declares no member for its receiver.
    if (content.empty() && std::string_view(Py_TYPE(object)->tp_name) == "method-wrapper") {
        content.push_back({receiver, first_referent(object)});
    }
}

void read_members(PyObject* container, std::vector<held>& content) {
    if (PyAnySet_Check(container)) {
        const auto* set = reinterpret_cast<PySetObject*>(container);
        for (const auto& entry : std::span(set->table, set->mask + 1)) {
            const bool is_deleted = entry.hash == -1;
            if (entry.key != nullptr && !is_deleted) {
                content.push_back({nullptr, entry.key});
            }
        }
    } else if (PyList_Check(container) || PyTuple_Check(container)) {
        for (PyObject* member : std::span(PySequence_Fast_ITEMS(container), Py_SIZE(container))) {
            content.push_back({nullptr, member});
        }
    } else {
        // A deque visits its members in order, after its class if that is a heap type.
        const auto referents =
            referents_of(container, base_named(Py_TYPE(container), "collections.deque"));
        for (PyObject* member : std::span(referents).last(Py_SIZE(container))) {
            content.push_back({nullptr, member});
        }
    }
}

void read_dict(PyObject* dict, std::vector<held>& content) {
    held entry{};
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &entry.key, &entry.value) != 0;) {
        content.push_back(entry);
    }
}

// An OrderedDict has an order of its own, in which it visits its keys after its attributes.
void put_in_own_order(PyObject* ordered, std::vector<held>& content) {
    auto keys = referents_of(ordered, &PyODict_Type);
    if (!keys.empty() && PyDict_CheckExact(keys.front())) {
        keys.erase(keys.begin());
    }
    keys.resize(content.size());
    if (std::ranges::equal(keys, content, {}, {}, &held::key)) {
        return;
    }
    std::unordered_map<PyObject*, std::size_t> ranks;
    for (PyObject* key : keys) {
        ranks.emplace(key, ranks.size());
    }
    std::ranges::stable_sort(content, {}, [&](const held& entry) { return ranks[entry.key]; });
}

// A cache visits its class; then, if it is bounded, the key, the result and the link's class of
// each entry; and then its dict. An unbounded cache has the results themselves in that dict.
void read_cache(PyObject* cache, std::vector<held>& content) {
    constexpr std::size_t per_link = 3;
    const auto referents = referents_of(cache, Py_TYPE(cache));
    std::size_t at = 1;
    // No key is a dict, since a key has to be hashable.
    for (; at + per_link < referents.size() && !PyDict_CheckExact(referents[at]); at += per_link) {
        content.push_back({referents[at], referents[at + 1]});
    }
    if (content.empty() && at < referents.size() && PyDict_CheckExact(referents[at])) {
        read_dict(referents[at], content);
    }
}

} // namespace

std::vector<PyObject*> referents_of(PyObject* object, const PyTypeObject* type) {
    std::vector<PyObject*> found;
    if (type->tp_traverse != nullptr) {
        const auto collect = [](PyObject* referent, void* list) {
            static_cast<std::vector<PyObject*>*>(list)->push_back(referent);
            return 0;
        };
        type->tp_traverse(object, collect, &found);
    }
    return found;
}

void read_content(access how, PyObject* container, std::vector<held>& content) {
    content.clear();
    PyObject* value = nullptr;
    switch (how) {
    case access::attribute:
    case access::item:
        read_dict(container, content);
        if (content.size() > 1 && PyODict_Check(container)) {
            put_in_own_order(container, content);
        }
        break;
    case access::members:
        read_members(container, content);
        break;
    case access::slot:
        read_slots(container, content);
        break;
    case access::cached:
        read_cache(container, content);
        break;
    case access::variable:
        value = PyCell_GET(container);
        break;
    case access::context:
        // The context, or the variable itself for its default, keeps the value alive.
        PyContextVar_Get(container, nullptr, &value);
        Py_XDECREF(value);
        break;
    }
    if (value != nullptr) {
        content.push_back({nullptr, value});
    }
}

void add_nature(PyObject* object, std::vector<held>& content) {
    static PyObject* const own_class = slot_name("__class__");
    static PyObject* const bases = slot_name("__bases__");
    static PyObject* const name = slot_name("__name__");
    static PyObject* const qualified_name = slot_name("__qualname__");
    static PyObject* const module = slot_name("__module__");
    static PyObject* const code = slot_name("__code__");
    if (PyFunction_Check(object)) {
        const auto* function = reinterpret_cast<PyFunctionObject*>(object);
        content.push_back({code, function->func_code});
        content.push_back({name, function->func_name});
        content.push_back({qualified_name, function->func_qualname});
        if (function->func_module != nullptr) {
            content.push_back({module, function->func_module});
        }
        return;
    }
    content.push_back({own_class, reinterpret_cast<PyObject*>(Py_TYPE(object))});
    if (PyType_Check(object) &&
        PyType_HasFeature(reinterpret_cast<PyTypeObject*>(object), Py_TPFLAGS_HEAPTYPE)) {
        const auto* type = reinterpret_cast<PyHeapTypeObject*>(object);
        content.push_back({bases, type->ht_type.tp_bases});
        content.push_back({name, type->ht_name});
        content.push_back({qualified_name, type->ht_qualname});
    }
}

std::size_t size_of(PyObject* container) {
    if (PyDict_Check(container)) {
        return PyDict_GET_SIZE(container);
    }
    if (PyAnySet_Check(container)) {
        return PySet_GET_SIZE(container);
    }
    const bool is_sequence =
        PyList_Check(container) || PyTuple_Check(container) || is_deque(container);
    return is_sequence ? Py_SIZE(container) : 0;
}

std::span<PyObject*> cells_of(PyObject* function) {
    PyObject* closure = PyFunction_GET_CLOSURE(function);
    if (closure == nullptr) {
        return {};
    }
    // The free variables come last among the names of a function's variables.
    PyObject* names =
        reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function))->co_localsplusnames;
    if (Py_SIZE(closure) == 1 &&
        PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, Py_SIZE(names) - 1),
                                         "__class__") == 0) {
        return {};
    }
    return {PySequence_Fast_ITEMS(closure), static_cast<std::size_t>(Py_SIZE(closure))};
}

PyTypeObject* base_named(PyTypeObject* type, const char* name) {
    while (type != nullptr && std::strcmp(name, type->tp_name) != 0) {
        type = type->tp_base;
    }
    return type;
}

bool derives_from(PyTypeObject* type, const char* name) {
    return base_named(type, name) != nullptr;
}

PyObject* attributes_of(PyObject* object) {
    if (PyType_Check(object)) {
        return reinterpret_cast<PyTypeObject*>(object)->tp_dict;
    }
    PyObject* dict = nullptr;
    if (const PyTypeObject* native = base_named(Py_TYPE(object), "_thread._local")) {
        // This gives the present thread's dict, and skips a subclass's hook.
        static PyObject* const name = PyUnicode_InternFromString("__dict__");
        dict = native->tp_getattro(object, name);
    } else if (Py_TYPE(object)->tp_dictoffset != 0) {
        dict = PyObject_GenericGetDict(object, nullptr);
    }
    if (dict == nullptr) {
        PyErr_Clear();
    }
    Py_XDECREF(dict);
    return dict;
}

PyObject* present_dict_of(PyObject* instance) {
    PyObject** place = _PyObject_GetDictPtr(instance);
    return place != nullptr ? *place : nullptr;
}

PyObject* wrapped_by(PyObject* wrapper) {
    static PyObject* const key = PyUnicode_InternFromString("__wrapped__");
    // To ask a function for its dict would make one.
    PyObject* attributes = PyFunction_Check(wrapper)
                               ? reinterpret_cast<PyFunctionObject*>(wrapper)->func_dict
                               : attributes_of(wrapper);
    return attributes != nullptr ? PyDict_GetItem(attributes, key) : nullptr;
}

bool is_namespace(PyObject* value) {
    static PyObject* const key = PyUnicode_InternFromString("__builtins__");
    return PyDict_CheckExact(value) && PyDict_GetItem(value, key) != nullptr;
}

bool is_deque(PyObject* object) {
    return derives_from(Py_TYPE(object), "collections.deque");
}

bool is_native_iterator(PyTypeObject* type) {
    const std::string_view name = type->tp_name;
    const bool is_built_in =
        !PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) && name.find('.') == name.npos;
    return type->tp_iternext != nullptr && (is_built_in || name.starts_with("itertools."));
}

bool is_lru_cache(PyObject* object) {
    return std::string_view(Py_TYPE(object)->tp_name) == "functools._lru_cache_wrapper";
}

PyObject* first_referent(PyObject* object) {
    // A method-wrapper visits its descriptor before its receiver.
    for (PyObject* referent : referents_of(object, Py_TYPE(object))) {
        if (!PyType_Check(referent) && !Py_IS_TYPE(referent, &PyWrapperDescr_Type)) {
            return referent;
        }
    }
    return Py_None;
}

PyObject* references_in(PyObject* weak_container) {
    static PyObject* const key = slot_name("data");
    const auto attributes =
        py::reinterpret_steal<py::object>(PyObject_GenericGetDict(weak_container, nullptr));
    if (!attributes) {
        PyErr_Clear();
        return nullptr;
    }
    PyObject* found = PyDict_GetItem(attributes.ptr(), key);
    return found != nullptr && (PyDict_Check(found) || PySet_Check(found)) ? found : nullptr;
}

py::object swap_cached_function(py::handle cache, py::handle current, py::handle function) {
    if (!is_lru_cache(cache.ptr())) {
        throw py::type_error("this is not a functools.lru_cache");
    }
    // The cache's layout is private and differs by version, so the field is found by its value.
    const std::span fields(reinterpret_cast<PyObject**>(cache.ptr()),
                           Py_TYPE(cache.ptr())->tp_basicsize / sizeof(PyObject*));
    if (std::ranges::count(fields, current.ptr()) != 1) {
        throw py::value_error("the cache does not call that function");
    }
    *std::ranges::find(fields, current.ptr()) = function.inc_ref().ptr();
    return py::reinterpret_steal<py::object>(current);
}

} // namespace xspawn::python
