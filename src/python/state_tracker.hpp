// Finds what has changed inside imported modules, without holding or calling anything in them.
//
// When an import ends, the tracker walks all that the module leads to, and records the identity of
// each entry of each container. That record is the baseline: what a new process gets by the same
// import. A look compares live containers with it. Dicts report their own changes, and the other
// containers are polled, by package. An object that arrives later is not entered, since it is sent
// whole. What a change means is for _transfer/modules/ to say.
//
// state_walk.cpp builds the graph, state_functions.cpp watches the functions that are left out of
// it, state_tracker.cpp compares, state_baseline.cpp takes in what later imports change,
// state_paths.cpp finds paths, and state_report.cpp tells Python what differs. Every call needs the
// GIL.
#pragma once

#include "python/address_map.hpp"
#include "python/dict_watch.hpp"
#include "python/state_graph.hpp"
#include "python/state_policy.hpp"
#include "python/type_changes.hpp"

#include <deque>
#include <map>
#include <unordered_set>

namespace xspawn::python {

class state_tracker final : private dict_listener, private type_listener {
public:
    // The packages whose containers are polled. Without a list, all are.
    using packages = std::optional<std::vector<std::string>>;

    // `policy` is _transfer/model/policy.py.
    explicit state_tracker(const py::object& policy);
    state_tracker(const state_tracker&) = delete;
    state_tracker& operator=(const state_tracker&) = delete;
    ~state_tracker();
    // After this, no dict reports to the tracker, and it finds nothing.
    void close();

    // Marks what has changed since the last look with `moment`. With `polls_collections`, the
    // lists, sets and deques of all other packages are polled too.
    void look(const packages& polled, std::uint32_t moment, bool polls_collections);
    // Takes the new (name, module, is_local) as they are now, and takes what has changed since the
    // last look, in dicts that report and in the polled packages, as an import's doing. Returns the
    // (module, steps, how, key, is_new) of those changes.
    py::list absorb(const py::list& modules, const packages& polled, bool polls_collections);

    // These objects were put into modules earlier. If `absorb` finds one before the next call, or
    // something that one holds, it tracks its changes but gives `path_of` no path to it.
    void set_foreign(const py::list& objects);

    // By its number, each holder with a mark after `serial`: the fields of a Change in
    // _transfer/modules/differences.py, or None if no module leads to it any more.
    py::dict changes_since(std::uint32_t serial);
    std::uint32_t serial() const { return m_serial; }
    // Counts how often an import's object has left its place or come back. Each time, other holders
    // may vanish or reappear, and objects may lose or regain their paths, all without a new mark.
    std::uint32_t displacements() const { return m_displacements; }
    // The packages in which something has a mark after `serial`.
    std::vector<std::string> packages_changed_since(std::uint32_t serial) const;
    // The holder with this number, from a Change, is never compared again.
    void mute(std::size_t number);
    // The (object, module, steps, is_certain) of each opaque object that may have changed. One that
    // has no path is listed only once, with an empty string for its module.
    py::list opaque_objects(const packages& wanted);
    // Marks the containers that lead to such an object, which are sent whole from then on.
    void carry(py::handle object);
    // No path leads to or through this object any more, since a new process has another in its
    // place.
    void disown(py::handle object);
    // Takes a global out of its module's baseline, so that it counts as added since the import.
    void take_as_added(py::handle module, py::handle name, py::handle value);
    // While a module's globals are set aside, they are not compared, and nothing leads through
    // them.
    void set_aside(py::handle module, bool is_aside);
    // The (module, steps) by which a new process finds its own of this object, or None.
    py::object path_of(py::handle object);
    // A quick test, which is true of each object that has a path.
    bool may_know(PyObject* object) const { return m_nodes_by_address.find(object) != nullptr; }
    // The (owner, how, key, object) of each place that no longer holds the object that its import
    // put there. The object is None unless it is known to be alive.
    py::list displaced();
    // Whether the import left this object under that name, in the holder with this number.
    bool had(std::size_t number, py::handle name, py::handle object) const;

private:
    struct unentered {
        state_holder* holder;
        py::object container;
    };
    struct amendment {
        state_holder* holder;
        py::object key; // It is None if there is none.
        bool is_new;
    };
    struct path_search {
        bool allows_objects = false; // As keys, besides plain ones, classes and functions.
        bool allows_lost = false;    // It may lead through objects that have been displaced.
        std::vector<state_node*> tried;
        state_module* root = nullptr;
    };
    // What a summary has found to differ in a function or a cell.
    struct late_change {
        bool in_value = false; // That is a function's defaults, or a cell's content.
        bool in_dicts = false;
        bool in_code = false;
        bool in_names = false;

        bool is_any() const { return in_value || in_dicts || in_code || in_names; }
    };
    using node_set = std::unordered_set<const state_node*>;
    class pass;
    static constexpr std::size_t lives_in_block = 4096;

    void on_dict_event(PyObject* dict, PyObject* key, bool is_freed) noexcept override;
    int on_type_change(PyObject* object, const std::function<int()>& assign) noexcept override;

    // state_walk.cpp
    void add_module(const py::str& name, PyObject* module, bool is_local);
    void descend();
    liveness* new_liveness(bool is_alive);
    state_entry record(state_holder& parent, const held& live);
    identity record_key(state_holder& parent, PyObject* key);
    identity record_value(state_holder& parent, const held& live);
    state_node* node_for(PyObject* object, bool may_be_weak);
    bool is_entered(const state_holder& parent, PyObject* value, int depth);
    bool is_entered_function(const state_holder& parent, PyObject* value, int depth);
    bool has_mutable_fields(const state_holder& parent, PyObject* function, int depth);
    const state_module* home_of(PyObject* function) const;
    bool belongs_elsewhere(PyObject* module_name) const;
    void enter(state_node& node, state_module& module);
    void enter_fields(state_node& function);
    void enter_instance(state_node& node);
    void enter_weak_container(state_node& node);
    state_holder& new_holder(state_node& node, access how);
    void add_holder(state_node& node, access how);

    // state_functions.cpp
    void summarise(state_holder& holder, PyObject* value);
    void poll_summaries(state_package& package);
    void note_present_functions(state_package& package);
    void enter_late(state_holder& holder);
    void blank_out_changes(const state_holder& holder, std::vector<held>& live) const;

    // state_tracker.cpp
    static void start_polling(state_holder& holder);
    void detach_dict(state_holder& holder);
    void choose_polled(const packages& polled, bool polls_collections);
    void compare_all();
    state_node* living_node(PyObject* object);
    bool is_alive(state_node& node);
    bool refresh(state_holder& holder);
    PyObject* container_of(state_holder& holder);
    void compare(state_holder& holder, PyObject* container);
    void note_changes(state_holder& holder, const std::vector<held>& live, change_mark mark);
    departure& departure_of(state_holder& holder);
    void mark_dirty(state_holder& holder);
    change_mark next_mark() { return {m_moment, ++m_serial}; }

    // state_baseline.cpp
    state_holder* globals_of(py::handle module);
    bool amend(state_holder& holder, const std::vector<held>& live, bool is_import);
    static void replace_baseline(state_holder& holder, std::vector<state_entry> baseline);

    // state_paths.cpp
    py::object key_of(state_holder& holder, std::size_t position);
    py::object key_to(state_holder& holder, const state_node& node);
    bool is_usable_key(py::handle key, path_search& search);
    std::optional<py::list> steps_to(state_node& node, path_search& search);
    py::object path_to(state_node& node);
    std::vector<state_holder*> carriers_of(state_node& node, node_set& searched);
    void make_carrier(state_holder& holder, change_mark mark);

    // state_report.cpp
    py::object describe(state_holder& holder, std::size_t number);

    state_policy m_policy;
    std::deque<state_module> m_modules;
    std::deque<state_node> m_nodes;
    std::deque<state_holder> m_holders;
    std::deque<std::array<liveness, lives_in_block>> m_lives;
    std::size_t m_life_count = 0;
    std::unordered_map<std::string, state_module*, text_hash, std::equal_to<>> m_modules_by_name;
    std::map<std::string, state_package, std::less<>> m_packages;
    address_map<state_node> m_nodes_by_address;
    address_map<state_holder> m_holders_by_dict;
    std::unordered_map<const state_node*, state_holder*> m_holders_of_natures;
    std::vector<state_holder*> m_collections; // These are all lists, sets and deques.
    std::vector<state_holder*> m_dirty;
    std::vector<state_holder*> m_departed; // A holder's number is its position here.
    std::vector<state_package*> m_chosen;  // Those that this pass polls.
    std::deque<unentered> m_unentered;
    std::vector<amendment> m_amended;
    std::vector<held> m_scratch;
    std::unordered_map<PyObject*, py::object> m_foreign;
    // These functions and cells are being entered late.
    std::unordered_map<PyObject*, late_change> m_late;
    // This pass has found that these large tuples and frozensets lead to nothing mutable.
    std::unordered_set<PyObject*> m_inert;
    unsigned long m_thread;
    std::uint32_t m_pass = 0;
    std::uint32_t m_moment = 0;
    std::uint32_t m_serial = 0;
    std::uint32_t m_displacements = 0;
    int m_depth = 0; // Of the recursion through parents.
    bool m_is_import = false;
    bool m_polls_collections = false;
    bool m_is_busy = false;
    bool m_is_closed = false;
};

py::str name_of(access how);
// The name of a holder's way of access, or "weak" for the entries of a weak container.
py::str kind_of(const state_holder& holder);

// One call of the tracker. The garbage collector is off during it, so no Python code runs, and an
// object that has been found alive stays so.
class state_tracker::pass {
public:
    pass(state_tracker& tracker, bool is_import);
    pass(const pass&) = delete;
    pass& operator=(const pass&) = delete;
    ~pass();

private:
    state_tracker& m_tracker;
    collector_pause m_pause;
};

} // namespace xspawn::python
