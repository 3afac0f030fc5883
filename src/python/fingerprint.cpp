// The one answer to "has this value changed?". Equal fingerprints imply equal pickles.
//
// The walk hashes what pickle would see, and numbers objects as pickle's memo does. It also hashes
// the addresses of objects that last, so that a replaced object counts as a change even if it is
// equal. _transfer/changes/fingerprints.py says how to look into each type.

#include "base/digest.hpp"
#include "os/write_watch.hpp"
#include "python/address_set.hpp"
#include "python/plain_walk.hpp"
#include "python/state_holders.hpp"

#include <datetime.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <span>
#include <unordered_map>

namespace xspawn::python {
namespace {

// `Plan` in _transfer/changes/fingerprints.py.
enum class plan : std::uint8_t { address, text, time, attributes, slots, buffer, tensor, reduce };

// What a walk notes for _transfer/changes/surveys.py, which compares a value with a fork's copy of
// it.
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

py::object steal(PyObject* object) {
    return py::reinterpret_steal<py::object>(object);
}
py::object name(const char* text) {
    return steal(PyUnicode_InternFromString(text));
}

struct tensor_names {
    py::object backward_hooks = name("_backward_hooks");
    py::object post_accumulate_hooks = name("_post_accumulate_grad_hooks");
    py::object data_ptr = name("data_ptr");
    py::object dtype = name("dtype");
    py::object grad = name("grad");
    py::object is_conj = name("is_conj");
    py::object is_cpu = name("is_cpu");
    py::object is_leaf = name("is_leaf");
    py::object is_neg = name("is_neg");
    py::object is_quantized = name("is_quantized");
    py::object nbytes = name("nbytes");
    py::object requires_grad = name("requires_grad");
    py::object shape = name("shape");
    py::object storage_offset = name("storage_offset");
    py::object stride = name("stride");
    py::object untyped_storage = name("untyped_storage");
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
            // Entering such a container runs no Python code, and dropping it frees nothing.
            const pending_object& next = m_pending.back();
            m_may_borrow =
                is_plain_container(next.object) && (!next.held || Py_REFCNT(next.object) > 1);
            if (!m_may_borrow) {
                hold_pending();
            }
            const pending_object current = std::move(m_pending.back());
            m_pending.pop_back();
            m_count_held = std::min(m_count_held, m_pending.size());
            m_is_passing = current.is_passing;
            const auto waiting = static_cast<std::ptrdiff_t>(m_pending.size());
            enter(current.object);
            // First things first, which is likely to be their order in memory.
            std::reverse(m_pending.begin() + waiting, m_pending.end());
        }
        mix(std::uint64_t{0}); // This spreads the last word, which the types' hash could cancel.
        return mixed(m_hash, m_hash_of_types);
    }

private:
    // To take a reference writes to an object, and after a fork that copies its page. An object is
    // therefore only borrowed until Python code is about to run, which could free it.
    struct pending_object {
        PyObject* object = nullptr;
        py::object held;
        bool is_passing = false;
    };

    static bool is_plain_container(PyObject* object) {
        return PyDict_CheckExact(object) || PyList_CheckExact(object) || PyTuple_CheckExact(object);
    }

    void hold_pending() {
        for (; m_count_held < m_pending.size(); ++m_count_held) {
            pending_object& each = m_pending[m_count_held];
            each.held = py::reinterpret_borrow<py::object>(each.object);
        }
    }

    // An object counts as one, and so does a kilobyte.
    void spend(std::size_t effort) {
        if (effort > m_effort) {
            throw std::overflow_error("the value is too large");
        }
        m_effort -= effort;
    }
    void mix(std::uint64_t word) { m_hash = mixed(m_hash, word); }
    // Each step of a hash waits for the one before, so the types have a hash of their own.
    void mix_type(const PyTypeObject* type) {
        m_hash_of_types = mixed(m_hash_of_types, reinterpret_cast<std::uintptr_t>(type));
    }
    void mix(const void* address) { mix(reinterpret_cast<std::uintptr_t>(address)); }
    void mix_bytes(std::string_view bytes) {
        spend(bytes.size() / 1024);
        mix(bytes.size() < 1024 ? std::hash<std::string_view>{}(bytes)
                                : std::hash<std::string>{}(digest(bytes)));
    }

    void mix_memory(std::string_view memory) {
        constexpr std::size_t large = std::size_t{64} * 1024;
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
        mix_type(type);
        if (type == &PyUnicode_Type || type == &PyBytes_Type) {
            mix_text(object);
        } else if (type == &PyFloat_Type) {
            mix(std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(object)));
        } else if (type == &PyLong_Type) {
            int overflow = 0;
            mix(PyLong_AsLongLongAndOverflow(object, &overflow));
            if (overflow != 0) {
                mix(PyObject_Hash(steal(PyNumber_ToBase(object, 16)).ptr()));
            }
        } else if (object == Py_None || type == &PyBool_Type) {
            mix(object);
        } else {
            see_shared(object);
        }
    }

    // Python stores a string's hash in it, which after a fork would copy its page.
    void mix_text(PyObject* text) {
        constexpr Py_ssize_t longest_read = 256;
        const bool is_str = PyUnicode_CheckExact(text);
        if (m_findings && is_str && PyUnicode_GET_LENGTH(text) <= longest_read) {
            const auto width = static_cast<std::size_t>(PyUnicode_KIND(text));
            mix(width);
            mix_bytes({static_cast<const char*>(PyUnicode_DATA(text)),
                       static_cast<std::size_t>(PyUnicode_GET_LENGTH(text)) * width});
        } else {
            const Py_hash_t stored = is_str ? reinterpret_cast<PyASCIIObject*>(text)->hash : -1;
            mix(stored != -1 ? stored : Py_TYPE(text)->tp_hash(text));
        }
    }

    // An object that may be met again. A passing one has no lasting address, and gets a number.
    void see_shared(PyObject* object) {
        if (m_seen.insert(object)) {
            ++m_count;
            if (!m_is_passing) {
                mix(object);
            } else if (Py_REFCNT(object) > 1) {
                m_numbers.emplace(object, m_count);
            }
            mix(std::uint64_t{0});
            enter_now_or_later(object);
        } else if (const auto known = m_numbers.find(object); known != m_numbers.end()) {
            mix(known->second);
        } else {
            mix(object);
        }
    }

    // A list of a million dicts is walked much quicker if they need not wait in `m_pending`.
    void enter_now_or_later(PyObject* object) {
        constexpr int deepest_recursion = 16;
        if (is_plain_container(object) && m_depth < deepest_recursion) {
            ++m_depth;
            enter(object);
            --m_depth;
            return;
        }
        m_pending.push_back({object, py::object(), m_is_passing});
        if (!m_may_borrow) {
            hold_pending();
        }
    }

    void enter(PyObject* object) {
        if (PyDict_CheckExact(object)) {
            mix(PyDict_GET_SIZE(object));
            PyObject* key = nullptr;
            PyObject* value = nullptr;
            Py_ssize_t at = 0;
            for (Py_ssize_t left = PyDict_GET_SIZE(object);
                 left > 0 && PyDict_Next(object, &at, &key, &value) != 0; --left) {
                see(key);
                see(value);
            }
        } else if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
            enter_items(object);
        } else if (PyAnySet_CheckExact(object)) {
            mix(PySet_GET_SIZE(object));
            for (const auto& member : py::handle(object)) {
                see(member.ptr());
            }
        } else {
            enter_instance(object);
        }
    }

    void enter_items(PyObject* sequence) {
        const std::span<PyObject* const> items(PySequence_Fast_ITEMS(sequence), Py_SIZE(sequence));
        mix(items.size());
        // A survey must know which objects it has met, and passing objects need their numbers.
        if (const auto hash = m_findings || m_is_passing ? std::nullopt : hash_plain_items(items)) {
            mix(*hash);
            return;
        }
        for (std::size_t at = 0; at < items.size(); ++at) {
            prefetch_after(items, at);
            see(items[at]);
        }
    }

    void enter_instance(PyObject* object) {
        const auto how = plan_for(Py_TYPE(object));
        if (how == plan::address) {
            mix_named(object);
        } else if (how == plan::text) {
            mix(py::hash(py::str(py::handle(object))));
        } else if (how == plan::time) {
            mix_time(object);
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

    // A function or a class that is made later may get the address of one that has been freed.
    void mix_named(PyObject* object) {
        mix(object);
        if (PyFunction_Check(object)) {
            auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(object));
            mix(py::hash(reinterpret_cast<PyObject*>(code)));
            mix(py::hash(code->co_filename));
        } else if (PyType_Check(object)) {
            mix(reinterpret_cast<PyTypeObject*>(object)->tp_mro);
        }
        if (m_findings) {
            m_findings->named.append(py::handle(object));
        }
    }

    // It is exactly a date or a datetime, which only the size of the object tells apart.
    void mix_time(PyObject* object) {
        mix((PyDateTime_GET_YEAR(object) * 16 + PyDateTime_GET_MONTH(object)) * 32 +
            PyDateTime_GET_DAY(object));
        if (std::cmp_greater(Py_TYPE(object)->tp_basicsize, sizeof(PyDateTime_Date))) {
            mix((PyDateTime_DATE_GET_HOUR(object) * 64 + PyDateTime_DATE_GET_MINUTE(object)) * 64 +
                PyDateTime_DATE_GET_SECOND(object));
            mix(PyDateTime_DATE_GET_MICROSECOND(object) * 2 + PyDateTime_DATE_GET_FOLD(object));
            see(PyDateTime_DATE_GET_TZINFO(object));
        }
    }

    void enter_attributes(PyObject* object, bool has_slots) {
        if (const auto dict = steal(PyObject_GenericGetDict(object, nullptr))) {
            enter(dict.ptr());
        } else {
            PyErr_Clear();
        }
        if (has_slots) {
            std::vector<held> slots;
            read_content(access::slot, object, slots);
            for (const auto& [name, value] : slots) {
                see(name);
                see(value);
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
            see_base(object);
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

    // A view of an array may be sent with all of that array.
    void see_base(PyObject* object) {
        if (std::string_view(Py_TYPE(object)->tp_name) == "numpy.ndarray") {
            const py::object base = py::handle(object).attr(m_base);
            if (Py_TYPE(base.ptr()) == Py_TYPE(object)) {
                see(base.ptr());
            }
        }
    }

    // It returns false, perhaps with an exception set, unless this is a dense tensor on the CPU.
    bool mix_tensor(PyObject* tensor) {
        const auto get = [](PyObject* holder, const py::object& name) {
            return steal(PyErr_Occurred() ? nullptr : PyObject_GetAttr(holder, name.ptr()));
        };
        const auto call = [](PyObject* holder, const py::object& name) {
            return steal(PyErr_Occurred() ? nullptr
                                          : PyObject_CallMethodNoArgs(holder, name.ptr()));
        };
        const tensor_names& names = m_tensor_names;
        if (get(tensor, names.is_cpu).ptr() != Py_True ||
            get(tensor, names.is_quantized).ptr() != Py_False) {
            return false;
        }
        const auto storage = call(tensor, names.untyped_storage);
        const auto address = call(storage.ptr(), names.data_ptr);
        const auto size = call(storage.ptr(), names.nbytes);
        const auto shape = get(tensor, names.shape);
        const auto strides = call(tensor, names.stride);
        const bool is_leaf = get(tensor, names.is_leaf).ptr() == Py_True;
        const auto needs_grad = get(tensor, names.requires_grad);
        const std::array facts{call(tensor, names.storage_offset), needs_grad,
                               call(tensor, names.is_conj), call(tensor, names.is_neg),
                               is_leaf ? get(tensor, names.grad) : py::none()};
        const auto dtype = get(tensor, names.dtype);
        if (!dtype) {
            return false;
        }
        const auto* memory = static_cast<const char*>(PyLong_AsVoidPtr(address.ptr()));
        const std::size_t bytes = memory != nullptr ? PyLong_AsSize_t(size.ptr()) : 0;
        mix(dtype.ptr());
        mix(static_cast<std::uint64_t>(is_leaf));
        for (const auto* sizes : {shape.ptr(), strides.ptr()}) {
            mix(PyTuple_GET_SIZE(sizes));
            for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(sizes); ++axis) {
                see(PyTuple_GET_ITEM(sizes, axis));
            }
        }
        for (const py::object& fact : facts) {
            see(fact.ptr());
        }
        if (needs_grad.ptr() == Py_True) { // Only a tensor that requires a gradient has hooks.
            see(py::handle(tensor).attr(names.backward_hooks).ptr());
            see(py::handle(tensor).attr(names.post_accumulate_hooks).ptr());
        }
        // Tensors that view one storage are pickled with one copy of all of it.
        const auto [known, is_new] = m_storages.try_emplace({memory, bytes}, m_storages.size());
        mix(known->second);
        if (is_new) {
            mix_memory({memory, bytes});
        }
        enter_attributes(tensor, false);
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

    py::object m_plan_of;
    py::object m_reduce;
    std::size_t m_effort;
    std::uint64_t m_hash = 0;
    std::uint64_t m_hash_of_types = 0;
    int m_depth = 0; // Of the containers that are being entered at once.
    // Inside what `reduce` has given, objects may be made anew each time.
    bool m_is_passing;
    std::optional<findings> m_findings;
    std::vector<py::object> m_passing;
    std::vector<pending_object> m_pending;
    std::size_t m_count_held = 0; // So many of the first pending objects are known to be held.
    bool m_may_borrow = false;
    address_set m_seen;
    std::unordered_map<PyTypeObject*, plan> m_plans;
    std::size_t m_count = 0; // Of the objects that have been met.
    std::unordered_map<PyObject*, std::size_t> m_numbers;
    std::map<std::pair<const char*, std::size_t>, std::size_t> m_storages;
    py::object m_base = name("base");
    tensor_names m_tensor_names;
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
        .def(py::init([](const py::object& plan_of, const py::object& reduce,
                         const py::object& ask_for_regions, bool by_content, std::size_t effort) {
            findings noted;
            noted.ask_for_regions = ask_for_regions;
            return std::make_unique<walk>(plan_of, reduce, std::move(noted), by_content, effort);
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
