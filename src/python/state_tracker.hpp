// Finds what has changed inside imported modules.
//
// It keeps a shallow copy of each dict, list, set, closure variable, context variable and set of
// slots that a module leads to. Dicts report their own changes; the few others are compared, by
// package. What a change means is for _transfer/state/ to say. Every call needs Python's lock.
#pragma once

#include "python/bindings.hpp"

#include <deque>
#include <unordered_map>
#include <unordered_set>

namespace xspawn::python {

// How a holder gives access to what it holds. The names are those of _transfer/state/paths.py.
enum class access : std::uint8_t { attribute, item, members, slot, variable, context, opaque };

struct held {
    py::object key;
    py::object value;
};

struct state_node {
    py::object object; // What its parent holds.
    py::object holder; // The same, or the dict of its attributes.
    access how = access::item;
    state_node* parent = nullptr;
    py::object key; // In the parent, or the module's name.
    std::vector<held> content;
    std::vector<std::unique_ptr<state_node>> children;
    std::vector<state_node*>* group = nullptr; // Its package's compared nodes.
    std::size_t place_in_group = std::string::npos;
    std::uint64_t version = 0;
    int depth = 0;
    bool is_local = false;
    bool is_late = false; // It was not there when the import ended.
};

std::vector<held> content_of(access how, PyObject* holder);
bool still_holds(const state_node& node);

class state_tracker {
public:
    // `policy` is _transfer/state/policy.py.
    explicit state_tracker(py::object policy);
    state_tracker(const state_tracker&) = delete;
    state_tracker& operator=(const state_tracker&) = delete;
    ~state_tracker();

    void ignore(const py::object& object);
    // Takes these (name, module, is_local) as they are now. Returns the opaque objects in them.
    py::list add_modules(const py::list& modules);
    // The changes since the last look, as the fields of _transfer/state/tracking.py's Change.
    // Besides dicts it compares the holders of `packages`, or of all if that is None.
    py::list look(const std::optional<std::vector<std::string>>& packages, bool is_import,
                  bool in_own_thread);
    // (module, steps, is_late), or None.
    py::object path_of(py::handle object) const;
    bool knows(py::handle object) const { return m_nodes.contains(object.ptr()); }

private:
    enum class treatment : std::uint8_t { skip, enter, opaque, indirect };

    state_node* add(state_node& parent, const held& entry, py::handle holder, access how,
                    bool is_late);
    void end_walk();
    void start_watching(state_node& node);
    void meet(state_node& parent, const held& entry, bool is_late);
    void meet_instance(state_node& parent, const held& entry, bool is_late);
    void meet_function(state_node& parent, const held& entry, bool is_late);
    void descend();
    bool is_cache(const state_node& parent, const held& entry);
    bool is_left_alone(PyObject* module_name);
    treatment treat(PyTypeObject* type, bool is_local);
    void compare(state_node& node, bool is_import, py::list& changes);
    void forget(state_node& node);

    py::object m_policy;
    py::object m_absent;
    py::dict m_answers;                                 // Of the policy, during one walk.
    py::dict m_cache_names;                             // Likewise.
    std::unordered_map<PyObject*, state_node*> m_nodes; // Null for those that are ignored.
    std::unordered_map<std::string, std::vector<state_node*>> m_groups;
    std::unordered_map<std::string, std::unique_ptr<state_node>> m_modules;
    std::vector<py::object> m_ignored;
    std::deque<state_node*> m_unentered;
    py::list m_opaque;
    // Dropping an object can run any code, so it waits until the tree is whole again.
    std::vector<std::unique_ptr<state_node>> m_dropped;
    bool m_is_busy = false;
};

} // namespace xspawn::python
