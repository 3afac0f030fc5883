// Which objects the state tracker enters. The names come from _transfer/model/policy.py.
//
// The lists are copied once, so that no Python code runs while the tracker walks.
#pragma once

#include "python/bindings.hpp"

#include <unordered_map>
#include <unordered_set>

namespace xspawn::python {

// A container that is larger than this, or that is met after a module has used up its entries, is
// opaque: it gets no baseline, and is sent as if it had changed. The user's own modules have lower
// limits, as they hold data sets where installed ones hold tables.
constexpr std::size_t widest_installed = 100'000;
constexpr std::size_t widest_local = 10'000;
constexpr std::size_t most_entries_installed = 1'000'000;
constexpr std::size_t most_entries_local = 100'000;

// With this hash, a container of strings can be searched for a view without a copy.
struct text_hash : std::hash<std::string_view> {
    using is_transparent = void;
};

class state_policy {
public:
    enum class treatment : std::uint8_t {
        leave,  // The tracker sees only whether the name is bound to another object.
        enter,  // It records the instance's attributes, slots, items or members.
        weak,   // It records the weak references in a weak container.
        opaque, // The content is native, and only a hand-over may look at it.
    };

    explicit state_policy(const py::object& policy);

    treatment treat(PyTypeObject* type);
    // Whether only the names in the module with this name, and in its classes, are recorded.
    bool is_machinery(PyObject* module_name) const;
    // Whether the class is one of multiprocessing's, whose instances processes share.
    bool is_shared(PyTypeObject* type) const;
    // Whether Python itself keeps this attribute.
    bool is_bookkeeping(PyObject* name) const;
    // A class may be freed between walks, and another may get its address.
    void forget_classes() { m_treatments.clear(); }

private:
    using names = std::unordered_set<std::string, text_hash, std::equal_to<>>;

    treatment find_treatment(PyTypeObject* type) const;

    names m_machinery;
    names m_tracked_parts; // Of machinery.
    names m_sharing;
    names m_bookkeeping;
    names m_opaque_classes;
    names m_unentered_classes;
    names m_weak_classes;
    names m_entered_classes;
    std::unordered_map<PyTypeObject*, treatment> m_treatments;
};

// This is empty for anything but a str that has a UTF-8 form.
std::string_view text_of(PyObject* text);
// The __module__ of a class that was made at run time, borrowed from it, or null.
PyObject* module_of_class(PyTypeObject* type);

} // namespace xspawn::python
