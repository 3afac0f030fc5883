// Tells that a large value has not changed, many times quicker than pickling it again would.
//
// It hashes what pickle would see, and the addresses of the mutable objects. Those mean something
// only for as long as the caller keeps the objects alive, as a pickler's memo does.

#include "base/digest.hpp"
#include "os/write_watch.hpp"
#include "python/address_set.hpp"
#include "python/state_tracker.hpp"

#include <algorithm>
#include <bit>
#include <span>

namespace xspawn::python {
namespace {

// The answers of `plan` in _transfer/fingerprints.py.
enum class plan : std::uint8_t { address, immutable, attributes, slots, buffer, tensor, reduce };

// What a walk notes for _transfer/surveys.py, which compares a value with a fork's copy of it.
struct findings {
    using regions = std::vector<std::pair<std::uintptr_t, std::uintptr_t>>;

    py::object ask_for_regions; // Gives the starts and ends of the shared mappings.
    std::optional<regions> shared_regions;
    py::list named;        // The objects that count by their address alone, and all types.
    py::list large_memory; // Views of large buffers, which the hash leaves out.

    bool is_shared(std::string_view memory) {
        if (!shared_regions) {
            shared_regions = ask_for_regions().cast<regions>();
        }
        const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
        return std::ranges::any_of(*shared_regions, [&](const auto& region) {
            return region.first <= address && address < region.second;
        });
    }
};

class walk {
public:
    // With a limit to its `effort`, it goes by content alone and not by addresses.
    walk(py::object plan_of, py::object reduce, std::optional<std::size_t> effort)
        : m_plan_of(std::move(plan_of)), m_reduce(std::move(reduce)),
          m_effort(effort.value_or(SIZE_MAX)), m_is_passing(effort.has_value()) {}

    walk(py::object plan_of, py::object reduce, findings noted, bool by_content, std::size_t effort)
        : m_plan_of(std::move(plan_of)), m_reduce(std::move(reduce)), m_effort(effort),
          m_is_passing(by_content), m_findings(std::move(noted)) {}

    const findings& found() const { return m_findings.value(); }
    bool has_met(py::handle object) const { return m_seen.contains(object.ptr()); }
    std::size_t effort_left() const { return m_effort; }

    std::uint64_t run(PyObject* root) {
        see(root);
        while (!m_pending.empty()) {
            const auto [object, is_passing] = std::move(m_pending.back());
            m_pending.pop_back();
            m_is_passing = is_passing;
            const auto waiting = static_cast<std::ptrdiff_t>(m_pending.size());
            enter(object.ptr());
            // First things first, which is likely to be their order in memory.
            std::reverse(m_pending.begin() + waiting, m_pending.end());
        }
        return m_hash;
    }

private:
    // An object counts as one, and so does a kilobyte.
    void spend(std::size_t effort) {
        if (effort > m_effort) {
            throw std::overflow_error("the value is too large");
        }
        m_effort -= effort;
    }
    void mix(std::uint64_t word) {
        m_hash = std::rotl((m_hash ^ word) * 0x9E3779B97F4A7C15ULL, 29) + 1;
    }
    void mix(const void* address) { mix(reinterpret_cast<std::uintptr_t>(address)); }
    void mix_bytes(std::string_view bytes) {
        spend(bytes.size() / 1024);
        mix(bytes.size() < 1024 ? std::hash<std::string_view>{}(bytes)
                                : std::hash<std::string>{}(digest(bytes)));
    }

    void mix_memory(std::string_view memory) {
        constexpr std::size_t large = 64 * 1024;
        if (m_findings && m_findings->is_shared(memory)) {
            return; // Both processes see the same content, whatever that is just now.
        }
        if (m_findings && memory.size() >= large) {
            spend(memory.size() / 1024);
            m_findings->large_memory.append(py::memoryview::from_memory(
                memory.data(), static_cast<py::ssize_t>(memory.size())));
        } else {
            mix_bytes(memory);
        }
    }

    void see(PyObject* object) {
        const auto* type = Py_TYPE(object);
        spend(1);
        mix(type);
        if (type == &PyUnicode_Type || type == &PyBytes_Type) {
            mix(type->tp_hash(object));
        } else if (type == &PyFloat_Type) {
            mix(std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(object)));
        } else if (type == &PyLong_Type) {
            int overflow = 0;
            mix(PyLong_AsLongLongAndOverflow(object, &overflow));
            if (overflow != 0) {
                mix(PyObject_Hash(py::handle(object).attr("__format__")("x").ptr()));
            }
        } else if (object == Py_None || type == &PyBool_Type) {
            mix(object);
        } else {
            mix(m_is_passing ? nullptr : object);
            if (m_seen.insert(object)) {
                m_pending.emplace_back(py::reinterpret_borrow<py::object>(object), m_is_passing);
            }
        }
    }

    void enter(PyObject* object) {
        if (PyDict_CheckExact(object)) {
            mix(PyDict_GET_SIZE(object));
            PyObject* key = nullptr;
            PyObject* value = nullptr;
            for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &value) != 0;) {
                see(key);
                see(value);
            }
        } else if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
            mix(Py_SIZE(object));
            for (Py_ssize_t at = 0; at < Py_SIZE(object); ++at) {
                see(PySequence_Fast_ITEMS(object)[at]);
            }
        } else if (PyAnySet_CheckExact(object)) {
            mix(PySet_GET_SIZE(object));
            for (const auto& member : py::handle(object)) {
                see(member.ptr());
            }
        } else {
            enter_instance(object);
        }
    }

    void enter_instance(PyObject* object) {
        const auto how = plan_for(Py_TYPE(object));
        if (how == plan::address || (how == plan::immutable && !m_is_passing)) {
            mix(object);
            if (m_findings && how == plan::address) {
                m_findings->named.append(py::handle(object));
            }
        } else if (how == plan::attributes || how == plan::slots) {
            enter_attributes(object, how == plan::slots);
        } else if (!(how == plan::buffer && mix_buffer(object)) &&
                   !(how == plan::tensor && mix_tensor(object))) {
            PyErr_Clear();
            m_is_passing = true;
            spend(50);
            see(m_passing.emplace_back(m_reduce(py::handle(object))).ptr());
        }
    }

    void enter_attributes(PyObject* object, bool has_slots) {
        if (const auto dict = steal(PyObject_GenericGetDict(object, nullptr))) {
            enter(dict.ptr());
        } else {
            PyErr_Clear();
        }
        if (has_slots) {
            for (const auto& [name, value] : content_of(access::slot, object)) {
                see(name.ptr());
                see(value.ptr());
            }
        }
    }

    bool mix_buffer(PyObject* object) {
        Py_buffer view{};
        if (PyObject_GetBuffer(object, &view, PyBUF_ANY_CONTIGUOUS | PyBUF_FORMAT) != 0) {
            return false;
        }
        const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> held(&view, PyBuffer_Release);
        const std::string_view format = view.format != nullptr ? view.format : "";
        const bool holds_objects = format.find('O') != format.npos;
        if (!holds_objects) {
            mix_bytes(format);
            mix(view.readonly);
            for (int axis = 0; axis < view.ndim; ++axis) {
                mix(view.shape[axis]);
                mix(view.strides[axis]);
            }
            mix_memory({static_cast<const char*>(view.buf), static_cast<std::size_t>(view.len)});
        }
        return !holds_objects;
    }

    // The version counts changes of shape too, but not what numpy or `.data` has written.
    bool mix_tensor(PyObject* tensor) {
        const auto get = [&](const py::object& name) {
            return steal(PyErr_Occurred() ? nullptr : PyObject_GetAttr(tensor, name.ptr()));
        };
        const auto call = [&](const py::object& name) {
            return steal(PyErr_Occurred() ? nullptr
                                          : PyObject_CallMethodNoArgs(tensor, name.ptr()));
        };
        if (get(m_is_cpu).ptr() != Py_True || get(m_requires_grad).ptr() != Py_False ||
            call(m_is_contiguous).ptr() != Py_True) {
            return false;
        }
        const auto address = call(m_data_ptr);
        const auto size = get(m_nbytes);
        const auto version = get(m_version);
        if (!version) {
            return false;
        }
        see(address.ptr());
        see(version.ptr());
        mix_bytes({static_cast<const char*>(PyLong_AsVoidPtr(address.ptr())),
                   PyLong_AsSize_t(size.ptr())});
        return true;
    }

    plan plan_for(PyTypeObject* type) {
        auto known = m_plans.find(type);
        if (known == m_plans.end()) {
            const auto answer = m_plan_of(py::handle(reinterpret_cast<PyObject*>(type)));
            known = m_plans.emplace(type, static_cast<plan>(answer.cast<int>())).first;
            if (m_findings) {
                m_findings->named.append(py::handle(reinterpret_cast<PyObject*>(type)));
            }
        }
        return known->second;
    }

    static py::object steal(PyObject* object) { return py::reinterpret_steal<py::object>(object); }
    static py::object name(const char* text) { return steal(PyUnicode_InternFromString(text)); }

    py::object m_plan_of;
    py::object m_reduce;
    std::size_t m_effort;
    std::uint64_t m_hash = 0;
    // Inside what `reduce` has given, objects may be made anew each time.
    bool m_is_passing;
    std::optional<findings> m_findings;
    std::vector<py::object> m_passing;
    std::vector<std::pair<py::object, bool>> m_pending;
    address_set m_seen;
    std::unordered_map<PyTypeObject*, plan> m_plans;
    py::object m_is_cpu = name("is_cpu");
    py::object m_requires_grad = name("requires_grad");
    py::object m_is_contiguous = name("is_contiguous");
    py::object m_data_ptr = name("data_ptr");
    py::object m_nbytes = name("nbytes");
    py::object m_version = name("_version");
};

} // namespace

void bind_fingerprint(py::module_& module) {
    py::class_<os::write_watch>(module, "WriteWatch")
        .def(py::init([](py::handle memory) {
            return std::make_unique<os::write_watch>(buffer_view(memory).bytes());
        }))
        .def("vouches_for", [](const os::write_watch& self, py::handle memory) {
            return self.vouches_for(buffer_view(memory).bytes());
        });
    py::class_<walk>(module, "Walk")
        .def(py::init([](py::object plan_of, py::object reduce, py::object ask_for_regions,
                         bool by_content, std::size_t effort) {
            return std::make_unique<walk>(std::move(plan_of), std::move(reduce),
                                          findings{.ask_for_regions = std::move(ask_for_regions)},
                                          by_content, effort);
        }))
        .def("run", [](walk& self, py::handle value) { return self.run(value.ptr()); })
        .def("has_met", &walk::has_met)
        .def("met_among",
             [](const walk& self, const py::list& objects) {
                 py::list met;
                 for (const auto& object : objects) {
                     if (self.has_met(object)) {
                         met.append(object);
                     }
                 }
                 return met;
             })
        .def_property_readonly("effort_left", &walk::effort_left)
        .def_property_readonly("named", [](const walk& self) { return self.found().named; })
        .def_property_readonly("large_memory",
                               [](const walk& self) { return self.found().large_memory; });
    module.def("fingerprint", [](py::handle value, py::object plan_of, py::object reduce,
                                 std::optional<std::size_t> effort) {
        return walk(std::move(plan_of), std::move(reduce), effort).run(value.ptr());
    });
}

} // namespace xspawn::python
