// Digests by which two processes can tell whether their imports have made the same values.
//
// Unlike a fingerprint, such a digest has no address in it, and no Python code runs for it. It goes
// by attributes, slots, items and members. It leaves out the content that the state tracker calls
// opaque, since that is sent in any case. Every call needs the GIL, and the garbage collector off.
#pragma once

#include "python/state_holders.hpp"
#include "python/state_policy.hpp"

#include <set>

namespace xspawn::python {

class portable_digests {
public:
    struct result {
        std::uint64_t digest = 0;
        // The value has something that only this process can use: an address, a descriptor that
        // the import has opened, or thread-local data.
        bool is_bound_to_process = false;
    };

    // `versions` has, for each local module's name, a text that changes with each reload. A
    // function or class of one of them counts together with that, unless it is `own_module`'s.
    portable_digests(state_policy& policy, py::handle own_module, py::handle versions,
                     std::set<int> descriptors);

    // An object that an earlier value has too counts by that value's digest. So if a value differs,
    // all later ones that share something with it do as well.
    result of(PyObject* value);
    // The digest of a function's name alone, for one whose defaults and closure count by
    // themselves.
    result of_name(PyObject* function);
    // The digest of an object's class and of the keys in `entries`, without their values.
    result of_shape(PyObject* object, const std::vector<held>& entries);

    // Whether this is the name of the own module, or of another local one.
    bool is_local(PyObject* module_name) const;

private:
    struct first_meeting {
        std::size_t value;  // This is the index in `m_digests`.
        std::size_t number; // So many objects of that value had been met before.
    };

    void begin();
    result end();
    void mix(std::uint64_t word);
    void mix_bytes(std::string_view bytes);
    void mix_text(PyObject* text);
    void mix_number(PyObject* number);
    void note_if_descriptor(PyObject* value);
    void mix_name(PyObject* module_name, PyObject* qualified_name);
    void mix_class(PyTypeObject* type);
    void mix_function(PyObject* function);
    void mix_native_value(PyObject* value);
    void mix_memory(PyObject* object);
    void mix_set(PyObject* set);
    void mix_content(access how, PyObject* container);
    bool mix_if_met(PyObject* object);
    void see(PyObject* value);
    void enter(PyObject* object);
    void enter_instance(PyObject* object);

    state_policy& m_policy;
    py::handle m_own_module;
    py::handle m_versions;
    std::set<int> m_descriptors;
    std::vector<std::uint64_t> m_digests;
    std::unordered_map<PyObject*, first_meeting> m_met;
    result m_result;
    std::size_t m_count = 0;  // The present value has had so many objects that can change.
    std::size_t m_effort = 0; // The present value has had so many entries that can change.
    int m_depth = 0;
    bool m_is_in_set = false;
};

// The function that a decorator has wrapped, borrowed from the wrapper's attributes, or null.
PyObject* function_wrapped_by(PyObject* wrapper);

} // namespace xspawn::python
