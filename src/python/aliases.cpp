// Finds the objects that two separately pickled values share.
//
// A Claims object is a pickler's persistent_id, so it sees every object that is pickled and must be
// quick. It notes each mutable one in the Aliases table under its own number, and calls back into
// Python only when the table already has another number. The table holds no references: an entry is
// a hint, which Python checks. It calls back too for an object that an import may have made.

#include "python/bindings.hpp"
#include "python/state_tracker.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>

namespace xspawn::python {
namespace {

class claims;

// Which value holds an object, and which packing of that value has seen it last.
struct holding {
    int number = 0;
    std::uint32_t packing = 0;
};

struct aliases {
    py::object has_identity; // Asked once for each type.
    std::unordered_map<PyObject*, holding> holders;
    std::uint32_t packings = 0;
    // By number, those of values that are packed already. They have too many to list above.
    std::map<int, std::weak_ptr<claims>> sealed;
};

bool looks_like_globals(PyObject* object) {
    static PyObject* const key = PyUnicode_InternFromString("__name__");
    return PyDict_CheckExact(object) && PyDict_GetItem(object, key) != nullptr;
}

class claims {
public:
    // The number by which `on_conflict` hears of an object that the tracker knows.
    static constexpr int in_a_module = -1;
    // The number by which it hears of a dict that may be the globals of a module.
    static constexpr int like_globals = -2;

    // The tracker may be null. It must live until `finish`.
    claims(std::shared_ptr<aliases> table, int number, py::object on_conflict,
           const state_tracker* tracker)
        : m_table(std::move(table)), m_number(number), m_packing(++m_table->packings),
          m_on_conflict(std::move(on_conflict)), m_tracker(tracker) {}
    claims(const claims&) = delete;
    claims& operator=(const claims&) = delete;

    // Objects that only the pickler made die here. Their addresses will be reused.
    ~claims() {
        for (PyObject* object : m_claimed) {
            if (m_table && Py_REFCNT(object) == 1) {
                m_table->holders.erase(object);
            }
            Py_DECREF(object);
        }
    }

    py::object see(PyObject* object) {
        if (PyAnySet_Check(object) && PySet_GET_SIZE(object) > 1) {
            sets.append(py::handle(object));
        }
        if (!has_identity(Py_TYPE(object))) {
            return py::none();
        }
        if (m_tracker != nullptr && looks_like_globals(object)) {
            if (auto reference = m_on_conflict(py::handle(object), like_globals);
                !reference.is_none()) {
                return reference;
            }
        }
        if (m_tracker != nullptr && m_tracker->may_know(object)) {
            if (auto reference = m_on_conflict(py::handle(object), in_a_module);
                !reference.is_none()) {
                return reference;
            }
        }
        for (const auto& [number, other] : m_table->sealed) {
            if (const auto held = other.lock(); held && number != m_number && held->has(object)) {
                if (auto reference = m_on_conflict(py::handle(object), number);
                    !reference.is_none()) {
                    return reference;
                }
            }
        }
        const holding own{m_number, m_packing};
        const auto [entry, is_new] = m_table->holders.try_emplace(object, own);
        if (!is_new) {
            const holding earlier = entry->second;
            if (earlier.packing == m_packing) {
                return py::none();
            }
            if (earlier.number != m_number) {
                auto reference = m_on_conflict(py::handle(object), earlier.number);
                if (!reference.is_none()) {
                    return reference;
                }
            }
            m_table->holders[object] = own;
        }
        m_claimed.push_back(Py_NewRef(object));
        return py::none();
    }

    void finish() {
        m_on_conflict = py::none();
        m_tracker = nullptr;
    }

    // Takes its objects out of its table, so that any table can adopt it.
    void seal() {
        std::erase_if(m_table->holders,
                      [&](const auto& each) { return each.second.number == m_number; });
        m_table->holders.rehash(0);
        m_table.reset();
        std::ranges::sort(m_claimed);
    }

    py::list objects() const {
        py::list all;
        for (PyObject* object : m_claimed) {
            all.append(py::handle(object));
        }
        return all;
    }

    // These two are for sealed ones.
    bool has(PyObject* object) const { return std::ranges::binary_search(m_claimed, object); }

    bool overlaps(const claims& other) const {
        auto theirs = other.m_claimed.begin();
        return std::ranges::any_of(m_claimed, [&](PyObject* object) {
            theirs = std::find_if(theirs, other.m_claimed.end(),
                                  [&](PyObject* each) { return each >= object; });
            return theirs != other.m_claimed.end() && *theirs == object;
        });
    }

    py::list sets; // Those that it has seen, for set_layout.cpp.

private:
    bool has_identity(PyTypeObject* type) {
        if (type == &PyLong_Type || type == &PyFloat_Type || type == &PyUnicode_Type ||
            type == &PyTuple_Type) {
            return false;
        }
        auto known = m_types.find(type);
        if (known == m_types.end()) {
            const py::handle handle(reinterpret_cast<PyObject*>(type));
            known = m_types.emplace(type, m_table->has_identity(handle).cast<bool>()).first;
        }
        return known->second;
    }

    std::shared_ptr<aliases> m_table;
    int m_number;
    std::uint32_t m_packing;
    py::object m_on_conflict;
    const state_tracker* m_tracker;
    std::vector<PyObject*> m_claimed;
    std::unordered_map<PyTypeObject*, bool> m_types;
};

// False if another number has any of its objects.
bool adopt(aliases& table, int number, const std::shared_ptr<claims>& packed) {
    if (table.sealed[number].lock() == packed) {
        return true;
    }
    const auto is_taken = [&](const auto& entry) {
        return entry.second.number != number && packed->has(entry.first);
    };
    const auto is_shared = [&](const auto& entry) {
        const auto other = entry.second.lock();
        return other && entry.first != number && packed->overlaps(*other);
    };
    if (std::ranges::any_of(table.holders, is_taken) ||
        std::ranges::any_of(table.sealed, is_shared)) {
        return false;
    }
    table.sealed[number] = packed;
    std::erase_if(table.sealed, [](const auto& entry) { return entry.second.expired(); });
    return true;
}

// A plain C function: pybind11's dispatch would cost more than pickling the object does.
PyObject* persistent_id(PyObject* capsule, PyObject* object) {
    try {
        auto* holder =
            static_cast<std::shared_ptr<claims>*>(PyCapsule_GetPointer(capsule, nullptr));
        return (*holder)->see(object).release().ptr();
    } catch (py::error_already_set& error) {
        error.restore();
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
}

py::object make_hook(const std::shared_ptr<claims>& self) {
    static PyMethodDef definition{"persistent_id", persistent_id, METH_O, nullptr};
    const py::capsule holder(new std::shared_ptr<claims>(self), [](void* pointer) {
        delete static_cast<std::shared_ptr<claims>*>(pointer);
    });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, holder.ptr()));
}

} // namespace

void bind_aliases(py::module_& module) {
    py::class_<aliases, std::shared_ptr<aliases>>(module, "Aliases")
        .def(py::init([](py::object test) { return std::make_shared<aliases>(std::move(test)); }))
        .def("adopt", adopt);
    py::class_<claims, std::shared_ptr<claims>>(module, "Claims")
        .def(py::init<std::shared_ptr<aliases>, int, py::object, const state_tracker*>())
        .def_readonly("sets", &claims::sets)
        .def("hook", make_hook)
        .def("objects", &claims::objects)
        .def("seal", &claims::seal)
        .def("has", [](const claims& self, py::handle object) { return self.has(object.ptr()); })
        .def("finish", &claims::finish);
}

} // namespace xspawn::python
