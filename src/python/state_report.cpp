// The state tracker's answers to Python. Only these hold strong references, for a hand-over.

#include "python/state_digest.hpp"
#include "python/state_tracker.hpp"

#include <algorithm>

namespace xspawn::python {
namespace {

constexpr std::size_t longest_search = 200;

py::object or_none(PyObject* object) {
    return py::reinterpret_borrow<py::object>(object != nullptr ? object : Py_None);
}

// A worker adds a new key at the end. This tells whether a dict must therefore be sent whole if a
// new key stands before the baseline's entry at `position`. That is not so for the many keys that
// later imports add to a library's caches, whose order means nothing.
bool minds_new_keys(const state_holder& holder, std::size_t position) {
    const bool is_from_own_import = position < holder.indexable;
    return holder.how == access::item && (is_from_own_import || holder.owner->module->is_local);
}

} // namespace

py::str name_of(access how) {
    constexpr std::array names{"attribute", "item",    "members", "slot",
                               "variable",  "context", "cached"};
    return py::reinterpret_steal<py::str>(
        PyUnicode_InternFromString(names.at(static_cast<std::size_t>(how))));
}

py::str kind_of(const state_holder& holder) {
    return holder.is_weak() ? py::str("weak") : name_of(holder.how);
}

// The key by which a new process finds this entry of the holder's baseline. It is null if there is
// none.
py::object state_tracker::key_of(state_holder& holder, const state_entry& entry) {
    if (holder.how == access::members) {
        const auto index = static_cast<std::size_t>(&entry - holder.baseline.data());
        return index < holder.indexable ? py::object(py::int_(index)) : py::object();
    }
    if (!holder.has_keys()) {
        return py::none();
    }
    if (py::object key = entry.key.object(); key || holder.how != access::item) {
        return key;
    }
    // The graph has only a digest of a key such as `(int, str)`, but the dict may still have it.
    std::vector<held> live;
    if (PyObject* container = container_of(holder)) {
        read_content(holder.how, container, live);
    }
    const auto found =
        std::ranges::find_if(live, [&](const held& now) { return entry.key.matches(now.key); });
    return py::reinterpret_borrow<py::object>(found != live.end() ? found->key : nullptr);
}

py::object state_tracker::key_to(state_holder& holder, const state_node& node) {
    const auto entry = std::ranges::find(holder.baseline, &node,
                                         [](const state_entry& each) { return each.value.node(); });
    return entry == holder.baseline.end() ? py::object() : key_of(holder, *entry);
}

// A key in a path travels too, and must arrive equal to the worker's own. One that has a path of
// its own needs a path without such keys, or else the two might never end.
bool state_tracker::is_usable_key(py::handle key, path_search& search) {
    PyObject* object = key.ptr();
    if (is_atom(object) || PyType_Check(object) || PyFunction_Check(object)) {
        return true;
    }
    state_node* node = m_nodes_by_address.find(object);
    if (node != nullptr && node->module != nullptr && node->is(object)) {
        path_search for_key{.allows_lost = true};
        if (!search.allows_objects || steps_to(*node, for_key)) {
            return search.allows_objects;
        }
    }
    if (PyWeakref_CheckRef(object)) {
        return is_usable_key(reinterpret_cast<PyWeakReference*>(object)->wr_object, search);
    }
    if (PyTuple_Check(object) || PyFrozenSet_Check(object)) {
        std::vector<held> members;
        read_content(access::members, object, members);
        return std::ranges::all_of(
            members, [&](const held& each) { return is_usable_key(each.value, search); });
    }
    // The copy of an ordinary object that is compared by identity would equal nothing.
    const bool is_by_identity = Py_TYPE(object)->tp_hash == PyBaseObject_Type.tp_hash;
    return !is_by_identity || m_policy.treat(Py_TYPE(object)) == state_policy::treatment::leave;
}

// A path leads through the baseline, even where a living object has been displaced since.
std::optional<py::list> state_tracker::steps_to(state_node& node, path_search& search) {
    if (node.module == nullptr || node.module->is_replaced) {
        return std::nullopt;
    }
    if (node.is_root) {
        search.root = node.module;
        return py::list();
    }
    if (search.tried.size() >= longest_search ||
        std::ranges::find(search.tried, &node) != search.tried.end()) {
        return std::nullopt;
    }
    search.tried.push_back(&node);
    for (std::size_t at = 0; at < node.parents.size(); ++at) {
        state_holder* parent = node.parents[at];
        const py::object key = key_to(*parent, node);
        const bool is_lost =
            parent->changed && std::ranges::binary_search(parent->changed->lost, &node);
        // A fork is told of a displaced object only if the tracker knows that it is alive.
        const bool is_barred = is_lost && !(search.allows_lost && is_alive(node));
        if (!key || is_barred || !is_usable_key(key, search)) {
            continue;
        }
        if (auto steps = steps_to(*parent->owner, search)) {
            steps->append(py::make_tuple(name_of(parent->how), key));
            return steps;
        }
    }
    return std::nullopt;
}

// A path through the present content comes first, since a fork may lack what was displaced.
py::object state_tracker::path_to(state_node& node) {
    for (auto search : {path_search{}, path_search{.allows_lost = true},
                        path_search{.allows_objects = true, .allows_lost = true}}) {
        if (const auto steps = steps_to(node, search)) {
            return py::make_tuple(search.root->name, py::tuple(*steps));
        }
    }
    return py::none();
}

py::object state_tracker::path_of(py::handle object) {
    if (m_is_busy || m_is_closed || !may_know(object.ptr())) {
        return py::none();
    }
    const pass running(*this, false);
    state_node* node = living_node(object.ptr());
    return node != nullptr && !node->is_foreign ? path_to(*node) : py::none();
}

bool state_tracker::had(std::size_t number, py::handle name, py::handle object) const {
    const state_holder& holder = *m_departed.at(number);
    const auto found = entry_index(holder.baseline, true).find({name.ptr(), object.ptr()}, 0);
    return found && holder.baseline[*found].value.matches(object.ptr());
}

py::list state_tracker::displaced() {
    py::list found;
    if (m_is_busy || m_is_closed) {
        return found;
    }
    const pass running(*this, false);
    // Looking at an owner's parents may add to the list, so this goes by index.
    for (std::size_t at = 0; at < m_departed.size(); ++at) {
        state_holder* holder = m_departed[at];
        if (holder->is_muted || !is_alive(*holder->owner)) {
            continue;
        }
        const auto& lost = holder->changed->lost;
        for (const state_entry& entry : holder->baseline) {
            state_node* node = entry.value.node();
            // A member may have moved, although its list still has it.
            const bool may_differ =
                holder->how == access::members || std::ranges::binary_search(lost, node);
            const py::object key =
                node != nullptr && may_differ ? key_of(*holder, entry) : py::object();
            if (key) {
                found.append(py::make_tuple(or_none(holder->owner->address), name_of(holder->how),
                                            key,
                                            or_none(is_alive(*node) ? node->address : nullptr)));
            }
        }
    }
    return found;
}

py::object state_tracker::describe(state_holder& holder, std::size_t number) {
    PyObject* container = refresh(holder) ? container_of(holder) : nullptr;
    const py::object path = path_to(*holder.owner);
    if (container == nullptr || path.is_none()) {
        return py::none();
    }
    const departure& changed = *holder.changed;
    const bool has_keys = holder.has_keys();
    std::vector<held> live;
    if (!changed.is_overgrown) {
        read_content(holder.how, container, live);
    }
    entry_index in_baseline(holder.baseline, has_keys);
    std::vector<bool> is_present(holder.baseline.size());
    py::list entries;
    std::size_t next = 0;
    bool is_reordered = false;
    bool has_met_new = false;
    // A worker can change an entry that it has only if it can be told that entry's key.
    bool lacks_key = false;
    const auto can_name = [&](py::handle key) {
        path_search search{.allows_objects = true};
        return holder.how != access::item || is_usable_key(key, search);
    };
    for (std::size_t at = 0; at < live.size() && at < changed.marks.size(); ++at) {
        const auto original = in_baseline.find(live[at], next);
        const bool is_moved =
            original && (*original < next || (has_met_new && minds_new_keys(holder, *original)));
        has_met_new = has_met_new || !original;
        const bool is_as_imported =
            original && holder.baseline[*original].value.matches(live[at].value);
        if (original) {
            is_present[*original] = true;
            next = std::max(next, *original + 1);
        }
        is_reordered = is_reordered || is_moved;
        const change_mark mark = changed.marks[at];
        if (!is_as_imported || mark.serial != 0) {
            const py::object key =
                holder.how == access::members ? py::int_(at) : or_none(live[at].key);
            lacks_key = lacks_key || (original && !can_name(key));
            entries.append(py::make_tuple(key, or_none(live[at].value), !original.has_value(),
                                          is_as_imported, mark.moment, mark.serial));
        }
    }
    py::list removed;
    std::size_t removed_count = 0;
    for (std::size_t at = 0; at < is_present.size() && !changed.is_overgrown; ++at) {
        if (!is_present[at]) {
            ++removed_count;
            if (const py::object key = holder.baseline[at].key.object(); key && can_name(key)) {
                removed.append(key);
            }
        }
    }
    // A foreign list may arrive with its new members, which must not be added again.
    const bool is_whole = changed.is_overgrown || changed.is_carrier || lacks_key ||
                          removed_count != removed.size() ||
                          (holder.owner->is_foreign && holder.how == access::members);
    const py::object owner = is_alive(*holder.owner) ? or_none(holder.owner->address) : py::none();
    return py::make_tuple(number, path[py::int_(0)], path[py::int_(1)], kind_of(holder), owner,
                          or_none(container), entries, removed, is_whole, is_reordered,
                          changed.latest.moment, changed.latest.serial,
                          changed.latest_removal.moment, changed.latest_removal.serial);
}

// Returns the nearest dict, list or set that has a path and still leads to a node without one, such
// as a member of a set. It is null if there is none.
state_holder* state_tracker::find_carrier(state_node& node) {
    std::vector<state_node*> inner{&node};
    for (std::size_t next = 0; next < inner.size() && next < longest_search; ++next) {
        state_node* child = inner[next];
        for (std::size_t at = 0; at < child->parents.size(); ++at) {
            state_holder& parent = *child->parents[at];
            if (!refresh(parent) ||
                (parent.changed && std::ranges::binary_search(parent.changed->lost, child))) {
                continue;
            }
            if (path_to(*parent.owner).is_none()) {
                inner.push_back(parent.owner);
            } else if (parent.has_dict() || parent.how == access::cached ||
                       (parent.how == access::members && !PyTuple_Check(parent.owner->address))) {
                return &parent;
            }
        }
    }
    return nullptr;
}

void state_tracker::make_carrier(state_holder& holder, change_mark mark) {
    departure& changed = departure_of(holder);
    changed.is_carrier = true;
    changed.latest = std::ranges::max(changed.latest, mark, {}, &change_mark::serial);
}

py::dict state_tracker::changes_since(std::uint32_t serial) {
    py::dict changes;
    if (m_is_busy || m_is_closed) {
        return changes;
    }
    const pass running(*this, false);
    std::vector<state_holder*> carriers;
    for (std::size_t number = 0; number < m_departed.size(); ++number) {
        state_holder& holder = *m_departed[number];
        if (holder.is_muted || holder.changed->latest.serial <= serial) {
            continue;
        }
        const py::object description = describe(holder, number);
        changes[py::int_(number)] = description;
        const bool lacks_path = description.is_none() && refresh(holder);
        if (state_holder* carrier = lacks_path ? find_carrier(*holder.owner) : nullptr) {
            make_carrier(*carrier, holder.changed->latest);
            if (std::ranges::find(carriers, carrier) == carriers.end()) {
                carriers.push_back(carrier);
            }
        }
    }
    for (state_holder* carrier : carriers) {
        const auto number = std::ranges::find(m_departed, carrier) - m_departed.begin();
        changes[py::int_(number)] = describe(*carrier, static_cast<std::size_t>(number));
    }
    return changes;
}

std::vector<std::string> state_tracker::packages_changed_since(std::uint32_t serial) const {
    std::vector<std::string> names;
    for (const auto& [name, package] : m_packages) {
        if (package.serial > serial) {
            names.push_back(name);
        }
    }
    return names;
}

py::list state_tracker::opaque_objects(const packages& wanted) {
    py::list found;
    if (m_is_busy || m_is_closed) {
        return found;
    }
    const pass running(*this, false);
    for (auto& [name, package] : m_packages) {
        if (wanted && std::ranges::find(*wanted, name) == wanted->end()) {
            continue;
        }
        for (opaque_object& each : package.opaque) {
            if (!is_alive(*each.node)) {
                continue;
            }
            PyObject* object = each.node->address;
            // One that has changed back is still listed, for the workers that got the change.
            each.has_changed =
                each.has_changed || !each.digest || each.digest != digest_of_memory(object);
            const py::object path = each.has_changed ? path_to(*each.node) : py::none();
            if (!path.is_none()) {
                found.append(py::make_tuple(or_none(object), path[py::int_(0)], path[py::int_(1)]));
            } else if (each.has_changed) {
                state_holder* carrier = find_carrier(*each.node);
                if (carrier != nullptr && !departure_of(*carrier).is_carrier) {
                    make_carrier(*carrier, next_mark());
                }
            }
        }
    }
    return found;
}

} // namespace xspawn::python
