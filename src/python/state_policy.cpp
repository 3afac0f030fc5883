#include "python/state_policy.hpp"

#include "python/state_holders.hpp"

#include <span>

namespace xspawn::python {
namespace {

// A native class has its module in its tp_name, and one written in Python does not.
std::string full_name(PyTypeObject* type) {
    std::string name = type->tp_name;
    const auto module = text_of(module_of_class(type));
    const bool is_whole = module.empty() || name.find('.') != std::string::npos;
    return is_whole ? name : std::string(module) + "." + name;
}

} // namespace

std::string_view text_of(PyObject* text) {
    if (text == nullptr || !PyUnicode_CheckExact(text)) {
        return {};
    }
    Py_ssize_t size = 0;
    const char* start = PyUnicode_AsUTF8AndSize(text, &size);
    if (start == nullptr) {
        PyErr_Clear();
        return {};
    }
    return {start, static_cast<std::size_t>(size)};
}

PyObject* module_of_class(PyTypeObject* type) {
    static PyObject* const key = PyUnicode_InternFromString("__module__");
    if (!PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) || type->tp_dict == nullptr) {
        return nullptr;
    }
    return PyDict_GetItem(type->tp_dict, key);
}

state_policy::state_policy(const py::object& policy) {
    const auto copy = [&](const char* list, names& into) {
        for (const auto& name : policy.attr(list)) {
            into.insert(name.cast<std::string>());
        }
    };
    copy("MACHINERY", m_machinery);
    copy("COMPILERS", m_machinery);
    copy("PARTS_OF_COMPILERS", m_tracked_parts);
    copy("SHARING", m_sharing);
    copy("BOOKKEEPING", m_bookkeeping);
    copy("OPAQUE_CLASSES", m_opaque_classes);
    copy("UNENTERED_CLASSES", m_unentered_classes);
    copy("WEAK_CLASSES", m_weak_classes);
    copy("ENTERED_CLASSES", m_entered_classes);
}

bool state_policy::is_machinery(PyObject* module_name) const {
    for (auto name = text_of(module_name); !name.empty();) {
        if (m_tracked_parts.contains(name)) {
            return false;
        }
        if (m_machinery.contains(name)) {
            return true;
        }
        const auto dot = name.rfind('.');
        name = name.substr(0, dot == std::string_view::npos ? 0 : dot);
    }
    return false;
}

bool state_policy::is_shared(PyTypeObject* type) const {
    return m_sharing.contains(text_of(module_of_class(type)));
}

bool state_policy::is_bookkeeping(PyObject* name) const {
    const auto text = text_of(name);
    return text.starts_with('_') && m_bookkeeping.contains(text);
}

state_policy::treatment state_policy::find_treatment(PyTypeObject* type) const {
    // Each version of Cython has classes of its own for functions, in a module such as _cython_3_1.
    const bool is_cython =
        std::string_view(type->tp_name).find("cython_function") != std::string::npos;
    if (type->tp_mro == nullptr || is_cython) {
        return treatment::leave;
    }
    if (is_native_iterator(type)) {
        return treatment::opaque;
    }
    for (PyObject* base : std::span(PySequence_Fast_ITEMS(type->tp_mro), Py_SIZE(type->tp_mro))) {
        const auto name = full_name(reinterpret_cast<PyTypeObject*>(base));
        if (m_unentered_classes.contains(name)) {
            return treatment::leave;
        }
        if (m_opaque_classes.contains(name)) {
            return treatment::opaque;
        }
        if (m_weak_classes.contains(name)) {
            return treatment::weak;
        }
        if (m_entered_classes.contains(name)) {
            return treatment::enter;
        }
    }
    return is_machinery(module_of_class(type)) ? treatment::leave : treatment::enter;
}

state_policy::treatment state_policy::treat(PyTypeObject* type) {
    auto known = m_treatments.find(type);
    if (known == m_treatments.end()) {
        known = m_treatments.emplace(type, find_treatment(type)).first;
    }
    return known->second;
}

} // namespace xspawn::python
