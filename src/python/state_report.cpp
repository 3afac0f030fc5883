// The state tracker's answers to Python. Only these hold strong references, for a hand-over.

#include "python/state_digest.hpp"
#include "python/state_tracker.hpp"

#include <algorithm>

namespace xspawn::python {
namespace {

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
        refresh(*holder); // After this, nothing in the pass replaces the baseline.
        const auto& lost = holder->changed->lost;
        for (std::size_t position = 0; position < holder->baseline.size(); ++position) {
            state_node* node = holder->baseline[position].value.node();
            // A member may have moved, although its list still has it.
            const bool may_differ =
                holder->how == access::members || std::ranges::binary_search(lost, node);
            const py::object key =
                node != nullptr && may_differ ? key_of(*holder, position) : py::object();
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
        holder.read(container, live);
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
    const bool is_incomplete = changed.is_overgrown || lacks_key ||
                               removed_count != removed.size() ||
                               (holder.owner->is_foreign && holder.how == access::members);
    const py::object owner = is_alive(*holder.owner) ? or_none(holder.owner->address) : py::none();
    return py::make_tuple(number, path[py::int_(0)], path[py::int_(1)], kind_of(holder), owner,
                          or_none(container), entries, removed, is_incomplete, changed.is_carrier,
                          is_reordered, changed.latest.moment, changed.latest.serial,
                          changed.latest_removal.moment, changed.latest_removal.serial);
}

py::dict state_tracker::changes_since(std::uint32_t serial) {
    py::dict changes;
    if (m_is_busy || m_is_closed) {
        return changes;
    }
    const pass running(*this, false);
    std::unordered_set<const state_holder*> carriers;
    node_set searched;
    for (std::size_t number = 0; number < m_departed.size(); ++number) {
        state_holder& holder = *m_departed[number];
        if (holder.is_muted || holder.changed->latest.serial <= serial) {
            continue;
        }
        const py::object description = describe(holder, number);
        changes[py::int_(number)] = description;
        if (description.is_none() && refresh(holder)) {
            for (state_holder* carrier : carriers_of(*holder.owner, searched)) {
                make_carrier(*carrier, holder.changed->latest);
                carriers.insert(carrier);
            }
        }
    }
    for (std::size_t number = 0; number < m_departed.size() && !carriers.empty(); ++number) {
        if (carriers.contains(m_departed[number])) {
            changes[py::int_(number)] = describe(*m_departed[number], number);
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
                found.append(py::make_tuple(or_none(object), path[py::int_(0)], path[py::int_(1)],
                                            each.digest.has_value()));
            } else if (each.has_changed && !std::exchange(each.was_listed_without_path, true)) {
                found.append(
                    py::make_tuple(or_none(object), "", py::tuple(), each.digest.has_value()));
            }
        }
    }
    return found;
}

} // namespace xspawn::python
