// The records in which the state tracker keeps the shape of imported modules.
//
// The graph holds no strong reference to any object, except to small keys and values made of
// strings and numbers. So each address in it may be stale, and is followed only after state_tracker
// has shown that the object is still alive.
#pragma once

#include "python/state_holders.hpp"

#include <array>
#include <memory>
#include <unordered_map>

namespace xspawn::python {

struct state_holder;

struct state_node;

// An object whose content the tracker does not record.
struct opaque_object {
    state_node* node;
    std::optional<std::uint64_t> digest; // Of its memory at the import, if that could be read.
    bool has_changed = false;
    bool was_listed_without_path = false;
};

struct state_package;

struct state_module {
    py::object name;
    state_package* package = nullptr;
    std::size_t entries = 0; // How many the graph has for this module alone.
    bool is_local = false;
    bool is_machinery = false;
    bool is_replaced = false; // Another module has been imported under its name.
};

// Whether a node or a holder was alive in the latest pass that asked. These are kept apart from
// the graph, since a pass writes many, and after a fork each page that it writes costs a fault.
struct liveness {
    std::uint32_t checked_in : 31 = 0;
    std::uint32_t is_alive : 1 = 0;
};

// The holders in which a node has been found. Most nodes have one, which then needs no allocation.
class parent_list {
public:
    std::size_t size() const;
    state_holder* operator[](std::size_t at) const { return at == 0 ? m_first : (*m_rest)[at - 1]; }
    // A holder is not added twice in a row.
    void add(state_holder* holder);
    void remove(const state_holder* holder);

private:
    state_holder* m_first = nullptr;
    std::unique_ptr<std::vector<state_holder*>> m_rest;
};

// An object that a module led to when its import ended.
struct state_node {
    PyObject* address = nullptr;
    std::uint64_t digest = 0; // It is compared only for an object without a weak reference.
    py::object weak;
    state_module* module = nullptr; // It is null until the object has been entered.
    parent_list parents;
    liveness* life = nullptr;
    std::uint32_t position = 0; // It was first found at this index of its first parent's baseline.
    bool is_root = false;
    bool is_dict = false;
    bool is_code = false;    // It is a function or a class.
    bool is_foreign = false; // The notebook has made it, and its module has only found it.
    bool is_opaque = false;
    // It is a native object with no weak reference, and has fields that the tracker cannot see.
    bool has_hidden_fields = false;
    bool may_be_freed = false; // It has hidden fields, and has left its only place.
    bool is_weak_container = false;
    bool has_changed = false; // Its content has differed from its import's.
    bool has_fields = false;  // It is a function whose defaults and closure have been entered.

    // Whether this live object is the one that was recorded, or one that has taken its place and
    // cannot be told from it but by content.
    bool is(PyObject* object) const;
    bool was_freed() const;
    // A new object often gets the address of the one that it replaces. One with hidden fields could
    // not be told from it, so no object counts as this one once it has been displaced.
    void note_displacement() {
        may_be_freed = may_be_freed || (has_hidden_fields && parents.size() == 1);
    }
};

// What stood in one place of a container, in one word: a node, a plain value or a digest.
class identity {
public:
    identity() = default;
    identity(const identity& other);
    identity(identity&& other) noexcept;
    identity& operator=(identity other) noexcept;
    ~identity();

    static identity of_node(state_node* node);
    static identity of_plain_key(PyObject* key);
    static identity of_digest(PyObject* value);
    // A plain value or a code object is kept, which lets it be recognised without reading it.
    // Others get a digest.
    static identity of_value(PyObject* value);

    // A null object matches the identity that is made by default.
    bool matches(PyObject* object) const;
    state_node* node() const;
    // The object itself, if it is a plain key or has a weak reference that is still alive.
    py::object object() const;
    // Equal to one of the two `lookups` of each object that it matches.
    std::uint64_t lookup() const;
    static std::array<std::uint64_t, 2> lookups(PyObject* object);

private:
    enum class tag : std::uint8_t { plain_key, node, digest };
    static constexpr std::uint64_t tag_mask = 3;

    explicit identity(std::uint64_t word) : m_word(word) {}
    tag kind() const { return static_cast<tag>(m_word & tag_mask); }
    PyObject* plain_key() const;

    std::uint64_t m_word = 0;
};

struct state_entry {
    identity key;
    identity value;
};

// When a change was found. `moment` is the caller's number for what was running.
struct change_mark {
    std::uint32_t moment = 0;
    std::uint32_t serial = 0; // It is zero for no change, and otherwise unique and increasing.
};

// How a holder stood at the last look, once it has differed from its import.
struct departure {
    std::vector<state_entry> seen;
    std::vector<change_mark> marks; // One for each entry of `seen`.
    change_mark latest;
    change_mark latest_removal;
    std::vector<const state_node*> lost; // The baseline's nodes that it no longer holds, sorted.
    bool is_overgrown = false;           // Then `seen` is empty, and it counts as changed whole.
    bool is_carrier = false; // It is sent whole, for a change in something inside that has no path.
};

// One way in which an object holds others. An object may have several, such as items and slots.
struct state_holder {
    state_node* owner = nullptr;
    PyObject* dict = nullptr; // The dict that reports to it, for as long as that is alive.
    std::vector<state_entry> baseline;
    std::unique_ptr<departure> changed;
    // This is a dict's version where dicts do not report, and how often a cache has been cleared.
    std::uint64_t version = 0;
    liveness* life = nullptr;
    std::uint32_t indexable = 0; // How many members have the index that a new process gives them.
    access how = access::item;
    bool is_dirty = false;
    bool is_muted = false;
    bool is_polled = false;
    bool has_lost_dict = false;       // Its first dict has been freed, or replaced by another.
    bool is_by_thread = false;        // Each thread sees other content.
    bool is_of_nature = false;        // Its slots are only those of `add_nature`.
    bool holds_hidden_fields = false; // One of its values has them.
    bool has_summaries = false;
    bool had_container = true;        // Whether it was alive when its summaries were last polled.
    bool has_stale_summaries = false; // It has changed since its summaries were last polled.

    // Replaces `content` with the entries of the holder's live container.
    void read(PyObject* container, std::vector<held>& content) const;
    const std::vector<state_entry>& last_seen() const { return changed ? changed->seen : baseline; }
    // Whether it has an instance's attributes, whose dict does not report that it is replaced.
    bool is_of_instance() const;
    bool has_dict() const { return how == access::attribute || how == access::item; }
    // Whether its container is the dict or set of weak references inside a weak container.
    bool is_weak() const { return owner->is_weak_container && how != access::attribute; }
    bool has_keys() const { return has_dict() || how == access::slot || how == access::cached; }
};

// The summary of one part of a function that has not been entered; see state_functions.cpp.
struct function_part {
    // In place of a cell's index, this stands for all the function's other fields.
    static constexpr std::uint32_t own = UINT32_MAX;

    state_holder* holder;
    PyObject* function;
    identity value; // It is that of the cell's content, or of the defaults.
    identity code;
    std::uint64_t digest_of_dicts = 0;
    std::uint64_t digest_of_names = 0;
    std::uint32_t cell = own;
    bool is_present = true; // While this is false, the function may have been freed.
};

struct state_package {
    std::vector<state_holder*> polled;     // The holders that do not report their changes.
    std::vector<state_holder*> summarised; // The holders that have functions in `summaries`.
    std::vector<function_part> summaries;
    std::vector<opaque_object> opaque;
    std::size_t entries = 0;     // How many the graph has for it.
    std::uint32_t polled_in = 0; // The last pass that was to poll it.
    std::uint32_t serial = 0;    // Of its latest change.
};

// Finds entries of a list by key or, if they have none, by value.
class entry_index {
public:
    entry_index(const std::vector<state_entry>& entries, bool has_keys);

    // `expected` is tried first, so that a container which is mostly unchanged needs no table.
    std::optional<std::size_t> find(const held& live, std::size_t expected);

private:
    const identity& identity_at(std::size_t position) const;

    const std::vector<state_entry>& m_entries;
    bool m_has_keys;
    std::unordered_map<std::uint64_t, std::size_t> m_positions;
};

// Whether the container holds just these entries, in this order.
bool holds_exactly(const std::vector<state_entry>& entries, const std::vector<held>& live);

} // namespace xspawn::python
