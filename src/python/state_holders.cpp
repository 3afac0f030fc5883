// Reading the holders that state_tracker.hpp copies, without running any Python code.

#include "python/state_tracker.hpp"

#include <structmember.h>

#include <algorithm>
#include <span>

namespace xspawn::python {
namespace {

// These call `visit(key, value)` while it returns true, and say whether it always did.
template <class Visit>
bool each_slot(PyObject* object, Visit visit) {
    for (auto* type = Py_TYPE(object); type != nullptr; type = type->tp_base) {
        const bool has_slots = PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) && Py_SIZE(type) > 0;
        for (auto* member = has_slots ? type->tp_members : nullptr;
             member != nullptr && member->name != nullptr; ++member) {
            if (member->type != T_OBJECT_EX) {
                continue;
            }
            auto* value =
                *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + member->offset);
            if (value != nullptr && !visit(member->name, value)) {
                return false;
            }
        }
    }
    return true;
}

template <class Visit>
bool each_member(PyObject* holder, Visit visit) {
    if (PyAnySet_Check(holder)) {
        const auto* set = reinterpret_cast<PySetObject*>(holder);
        return std::ranges::all_of(std::span(set->table, set->mask + 1), [&](const auto& entry) {
            return entry.key == nullptr || entry.hash == -1 || visit(entry.key);
        });
    }
    auto items = py::reinterpret_borrow<py::object>(holder);
    if (!PyList_Check(holder) && !PyTuple_Check(holder)) {
        items = py::list(items); // A deque.
    }
    return std::ranges::all_of(std::span(PySequence_Fast_ITEMS(items.ptr()), Py_SIZE(items.ptr())),
                               visit);
}

py::object only_value(access how, PyObject* holder) {
    if (how == access::variable) {
        return py::reinterpret_borrow<py::object>(PyCell_GET(holder));
    }
    PyObject* value = nullptr;
    PyContextVar_Get(holder, nullptr, &value);
    return py::reinterpret_steal<py::object>(value);
}

py::object borrow(PyObject* object) {
    return py::reinterpret_borrow<py::object>(object);
}

} // namespace

std::vector<held> content_of(access how, PyObject* holder) {
    std::vector<held> content;
    if (PyDict_Check(holder) && (how == access::attribute || how == access::item)) {
        content.reserve(PyDict_GET_SIZE(holder));
        PyObject* key = nullptr;
        PyObject* value = nullptr;
        for (Py_ssize_t at = 0; PyDict_Next(holder, &at, &key, &value) != 0;) {
            content.push_back({borrow(key), borrow(value)});
        }
    } else if (how == access::members) {
        each_member(holder, [&](PyObject* item) {
            content.push_back({{}, borrow(item)});
            return true;
        });
    } else if (how == access::slot) {
        each_slot(holder, [&](const char* name, PyObject* value) {
            content.push_back({py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name)),
                               borrow(value)});
            return true;
        });
    } else if (how == access::variable || how == access::context) {
        if (auto value = only_value(how, holder)) {
            content.push_back({py::none(), std::move(value)});
        }
    }
    return content;
}

bool still_holds(const state_node& node) {
    PyObject* holder = node.holder.ptr();
    auto next = node.content.begin();
    const auto is_next = [&](PyObject* value) {
        if (next == node.content.end()) {
            return false;
        }
        return (next++)->value.ptr() == value;
    };
    bool is_same = true;
    if (node.how == access::members) {
        is_same = each_member(holder, is_next);
    } else if (node.how == access::slot) {
        is_same = each_slot(holder, [&](const char*, PyObject* value) { return is_next(value); });
    } else if (const auto value = only_value(node.how, holder)) {
        is_same = is_next(value.ptr());
    }
    return is_same && next == node.content.end();
}

} // namespace xspawn::python
