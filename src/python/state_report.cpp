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

// The key by which a new process finds this entry of the holder's baseline. It is null if there is
// none.
py::object key_of(const state_holder& holder, const state_entry& entry) {
    if (holder.how == access::members) {
        const auto index = static_cast<std::size_t>(&entry - holder.baseline.data());
        return index < holder.indexable ? py::object(py::int_(index)) : py::object();
    }
    return holder.has_keys() ? entry.key.object() : py::none();
}

py::object key_to(const state_holder& holder, const state_node& node) {
    const auto entry = std::ranges::find(holder.baseline, &node,
                                         [](const state_entry& each) { return each.value.node(); });
    return entry == holder.baseline.end() ? py::object() : key_of(holder, *entry);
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

// A key in a path travels too. One that has a path of its own needs a path without such keys, or
// else the two might never end.
bool state_tracker::is_usable_key(py::handle key, path_search& search) {
    state_node* node = m_nodes_by_address.find(key.ptr());
    const bool is_named = PyType_Check(key.ptr()) || PyFunction_Check(key.ptr());
    if (is_named || node == nullptr || node->module == nullptr || !node->is(key.ptr())) {
        return true;
    }
    path_search of_key{.allows_lost = true};
    return search.allows_objects && steps_to(*node, of_key).has_value();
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
        const state_holder* parent = node.parents[at];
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
    for (state_holder* holder : m_departed) {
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
            entries.append(py::make_tuple(key, or_none(live[at].value), !original.has_value(),
                                          is_as_imported, mark.moment, mark.serial));
        }
    }
    py::list removed;
    std::size_t removed_count = 0;
    for (std::size_t at = 0; at < is_present.size() && !changed.is_overgrown; ++at) {
        if (!is_present[at]) {
            ++removed_count;
            if (const py::object key = holder.baseline[at].key.object()) {
                removed.append(key);
            }
        }
    }
    // A foreign list may arrive with its new members, which must not be added again.
    const bool is_whole = changed.is_overgrown || removed_count != removed.size() ||
                          (holder.owner->is_foreign && holder.how == access::members);
    const py::object owner = is_alive(*holder.owner) ? or_none(holder.owner->address) : py::none();
    return py::make_tuple(number, path[py::int_(0)], path[py::int_(1)], name_of(holder.how), owner,
                          or_none(container), entries, removed, is_whole, is_reordered,
                          changed.latest.moment, changed.latest.serial,
                          changed.latest_removal.moment, changed.latest_removal.serial);
}

py::dict state_tracker::changes_since(std::uint32_t serial) {
    py::dict changes;
    if (m_is_busy || m_is_closed) {
        return changes;
    }
    const pass running(*this, false);
    for (std::size_t number = 0; number < m_departed.size(); ++number) {
        state_holder& holder = *m_departed[number];
        if (!holder.is_muted && holder.changed->latest.serial > serial) {
            changes[py::int_(number)] = describe(holder, number);
        }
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
            }
        }
    }
    return found;
}

} // namespace xspawn::python
