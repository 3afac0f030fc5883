// The outline of a local module: a digest for each part of what its import has just made.
//
// A part is a place that can be set by itself: a global, an attribute of one of the module's
// classes, a function's defaults, a variable of a closure, a cached result, or an entry of a dict
// or an instance that nothing else refers to. _transfer/modules/outlines.py says what outlines are
// for.

#include "python/portable_digest.hpp"
#include "python/state_digest.hpp"

#include <algorithm>
#include <unordered_set>

namespace xspawn::python {
namespace {

// A dict or an instance that has more entries than this, or that lies deeper, is one part.
constexpr std::size_t most_entries_apart = 200;
constexpr std::size_t longest_path = 12;

bool is_from_abc(PyTypeObject* type) {
    PyObject* home = module_of_class(type);
    return home != nullptr && PyUnicode_Check(home) &&
           PyUnicode_CompareWithASCIIString(home, "abc") == 0;
}

class outline_walk {
public:
    // `divided` is None, or has the paths that an earlier outline has taken apart. This one then
    // has the same parts, whatever has come to refer to them.
    outline_walk(state_policy& policy, py::handle name, py::handle module, py::handle versions,
                 std::set<int> descriptors, py::handle divided)
        : m_policy(policy), m_name(name), m_globals(PyModule_GetDict(module.ptr())),
          m_divided(divided), m_digests(policy, name, versions, std::move(descriptors)) {}

    py::dict run() {
        for (const auto& [name, value] : named_entries(m_globals)) {
            add_part(step("attribute", name), value);
        }
        return m_parts;
    }

private:
    static py::tuple step(const char* how, py::handle key) {
        return py::make_tuple(py::reinterpret_steal<py::str>(PyUnicode_InternFromString(how)), key);
    }

    std::vector<held> named_entries(PyObject* dict) const {
        std::vector<held> entries;
        read_content(access::attribute, dict, entries);
        std::erase_if(entries, [&](const held& entry) {
            return !PyUnicode_CheckExact(entry.key) || m_policy.is_bookkeeping(entry.key);
        });
        return entries;
    }

    bool is_own_function(PyObject* value) const {
        return PyFunction_Check(value) && PyFunction_GET_GLOBALS(value) == m_globals;
    }

    py::tuple path() const { return {py::cast(m_path)}; }

    void record(portable_digests::result found) {
        m_parts[path()] = py::make_tuple(found.digest, found.is_bound_to_process);
    }

    void add_part(const py::tuple& last, PyObject* value) {
        m_path.push_back(last);
        if (is_own_function(value) && m_path.size() < longest_path) {
            record(m_digests.of_name(value));
            enter_definition(value);
        } else if (!add_entries_apart(value)) {
            record(m_digests.of(value));
            enter_definition(value);
        }
        m_path.pop_back();
    }

    // To set an entry of an object that something else refers to might change another module.
    bool add_entries_apart(PyObject* object) {
        const bool is_dict = PyDict_CheckExact(object);
        if (m_path.size() >= longest_path || (!is_dict && !is_plain_instance(object))) {
            return false;
        }
        if (m_divided.is_none() ? Py_REFCNT(object) > 1 : !m_divided.contains(path())) {
            return false;
        }
        PyObject* dict = is_dict ? object : attributes_of(object);
        if (dict == nullptr) {
            return false;
        }
        const auto entries = named_entries(dict);
        if (entries.empty() || entries.size() > most_entries_apart ||
            entries.size() < size_of(dict)) {
            return false;
        }
        record(m_digests.of_shape(object, entries));
        for (const auto& [key, value] : entries) {
            add_part(step(is_dict ? "item" : "attribute", key), value);
        }
        return true;
    }

    // Whether it has nothing but attributes, and each of its classes is the user's.
    bool is_plain_instance(PyObject* object) const {
        PyTypeObject* type = Py_TYPE(object);
        if (type->tp_dictoffset == 0) {
            return false;
        }
        for (; type != &PyBaseObject_Type; type = type->tp_base) {
            const bool has_slots = Py_SIZE(type) > 0;
            if (has_slots || !m_digests.is_local(module_of_class(type))) {
                return false;
            }
        }
        return true;
    }

    void enter_at(const py::tuple& last, PyObject* value) {
        m_path.push_back(last);
        enter_definition(value);
        m_path.pop_back();
    }

    // Adds the parts inside a function or class of this module, or inside a wrapper around one.
    void enter_definition(PyObject* value) {
        if (is_atom(value) || m_path.size() >= longest_path || !m_entered.insert(value).second) {
            return;
        }
        if (is_own_function(value)) {
            enter_function(value);
        } else if (PyType_Check(value)) {
            enter_class(reinterpret_cast<PyTypeObject*>(value));
        } else if (Py_IS_TYPE(value, &PyClassMethod_Type) ||
                   Py_IS_TYPE(value, &PyStaticMethod_Type)) {
            enter_at(step("slot", py::str("__func__")), py::handle(value).attr("__func__").ptr());
        } else if (PyObject* wrapped = function_wrapped_by(value)) {
            enter_at(step("attribute", py::str("__wrapped__")), wrapped);
            if (is_lru_cache(value) && is_own_function(wrapped)) {
                add_results(value);
            }
        }
    }

    void add_results(PyObject* cache) {
        std::vector<held> entries;
        read_content(access::cached, cache, entries);
        for (const auto& [key, result] : entries) {
            if (entries.size() <= most_entries_apart && is_plain_key(key)) {
                add_part(step("cached", key), result);
            }
        }
    }

    void enter_function(PyObject* function) {
        const auto* fields = reinterpret_cast<PyFunctionObject*>(function);
        if (fields->func_defaults != nullptr) {
            add_part(step("slot", py::str("__defaults__")), fields->func_defaults);
        }
        if (fields->func_kwdefaults != nullptr) {
            add_part(step("slot", py::str("__kwdefaults__")), fields->func_kwdefaults);
        }
        if (fields->func_dict != nullptr) {
            add_attributes(fields->func_dict, true);
        }
        const auto cells = cells_of(function);
        for (std::size_t at = 0; at < cells.size(); ++at) {
            if (PyObject* content = PyCell_GET(cells[at])) {
                m_path.push_back(step("slot", py::str("__closure__")));
                m_path.push_back(step("members", py::int_(at)));
                add_part(step("variable", py::none()), content);
                m_path.resize(m_path.size() - 2);
            }
        }
    }

    // A library's metaclass ties the objects in a class to it, and a copy of one would not do.
    void enter_class(PyTypeObject* type) {
        PyObject* home = module_of_class(type);
        if (!m_digests.is_local(home) || PyUnicode_Compare(home, m_name.ptr()) != 0) {
            return;
        }
        PyTypeObject* metaclass = Py_TYPE(type);
        while (m_digests.is_local(module_of_class(metaclass))) {
            metaclass = metaclass->tp_base;
        }
        const bool is_ordinary = metaclass == &PyType_Type || is_from_abc(metaclass);
        if (is_ordinary) {
            add_part(step("property", py::str("__bases__")), type->tp_bases);
        }
        add_attributes(type->tp_dict, is_ordinary);
    }

    // A method is no part, since its digest would tell no more than its name does.
    void add_attributes(PyObject* dict, bool with_objects) {
        for (const auto& [name, value] : named_entries(dict)) {
            const bool is_descriptor = Py_TYPE(value)->tp_descr_get != nullptr;
            const bool is_data = with_objects ? !is_descriptor : is_plain_key(value);
            if (is_data) {
                add_part(step("attribute", name), value);
            } else {
                enter_at(step("attribute", name), value);
            }
        }
    }

    state_policy& m_policy;
    py::handle m_name;
    PyObject* m_globals;
    py::handle m_divided;
    portable_digests m_digests;
    std::vector<py::tuple> m_path;
    std::unordered_set<PyObject*> m_entered;
    py::dict m_parts;
};

} // namespace

void bind_outline(py::module_& module) {
    py::class_<state_policy>(module, "Outliner")
        .def(py::init<py::object>())
        .def("outline",
             [](state_policy& policy, const py::str& name, const py::module_& imported,
                const py::dict& versions, std::set<int> descriptors, py::handle divided) {
                 const collector_pause pause;
                 policy.forget_classes();
                 return outline_walk(policy, name, imported, versions, std::move(descriptors),
                                     divided)
                     .run();
             })
        .def("digest", [](state_policy& policy, const py::str& name, py::handle value,
                          const py::dict& versions, std::set<int> descriptors) {
            const collector_pause pause;
            policy.forget_classes();
            const auto found =
                portable_digests(policy, name, versions, std::move(descriptors)).of(value.ptr());
            return py::make_tuple(found.digest, found.is_bound_to_process);
        });
}

} // namespace xspawn::python
