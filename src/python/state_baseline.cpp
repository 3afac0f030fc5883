// The state tracker's changes to a baseline, after the import that made it has ended.

#include "python/state_digest.hpp"
#include "python/state_tracker.hpp"

#include <algorithm>

namespace xspawn::python {
namespace {

// Python binds a submodule in its package just after the submodule's import has ended.
bool is_submodule(const state_holder& holder, const held& live) {
    static PyObject* const key = PyUnicode_InternFromString("__name__");
    if (!holder.owner->is_root || !PyModule_Check(live.value) || !PyUnicode_CheckExact(live.key)) {
        return false;
    }
    PyObject* name = PyDict_GetItem(PyModule_GetDict(live.value), key);
    return name != nullptr && PyUnicode_CheckExact(name) &&
           to_bytes(name) == to_bytes(holder.owner->module->name) + "." + to_bytes(live.key);
}

// Whether a library's place had been changed, by another value or in place, when it was last seen.
// An import may build on that, as in `known = known | more`, so what it puts there is a change too.
// In a local module, workers show the import the former value instead.
//
// The positions are those of the place's key in what was seen, and in the baseline.
bool was_changed(const state_holder& holder, std::optional<std::size_t> before,
                 std::optional<std::size_t> original) {
    if (holder.owner->module->is_local || holder.owner->module->is_machinery) {
        return false;
    }
    const std::vector<state_entry>& seen = holder.last_seen();
    if (holder.how == access::variable || holder.how == access::context) {
        before = seen.empty() ? std::nullopt : std::optional<std::size_t>(0);
        original = holder.baseline.empty() ? std::nullopt : std::optional<std::size_t>(0);
    }
    if (!before || !original) {
        return before.has_value();
    }
    const identity& value = holder.baseline[*original].value;
    return value.lookup() != seen[*before].value.lookup() ||
           (value.node() != nullptr && value.node()->has_changed);
}

} // namespace

// Moves into the baseline what an import has changed since the last look, and outside an import
// the submodules that Python has bound. Returns whether that is all that has changed.
bool state_tracker::amend(state_holder& holder, const std::vector<held>& live, bool is_import) {
    const bool has_keys = holder.has_keys();
    const std::vector<state_entry>& seen = holder.last_seen();
    entry_index in_seen(seen, has_keys);
    entry_index in_baseline(holder.baseline, has_keys);
    std::vector<bool> is_still_there(seen.size());
    std::vector<bool> is_settled(holder.baseline.size());
    std::vector<state_entry> baseline;
    bool is_all = true;
    std::size_t next_seen = 0;
    std::size_t next_baseline = 0;
    for (const held& now : live) {
        const auto before = in_seen.find(now, next_seen);
        const auto original = in_baseline.find(now, next_baseline);
        if (!has_keys && holder.changed && original && *original < next_baseline) {
            return false; // A cell has reordered the list, so it is sent whole in any case.
        }
        next_seen = before ? *before + 1 : next_seen;
        next_baseline = original ? *original + 1 : next_baseline;
        if (before) {
            is_still_there[*before] = true;
        }
        if (original) {
            is_settled[*original] = true;
        }
        const bool is_same = before && seen[*before].value.matches(now.value);
        const bool is_bound_module = !is_same && !original && is_submodule(holder, now);
        const bool is_derived = is_import && !is_same && was_changed(holder, before, original);
        if (!is_same && is_import && !is_bound_module) {
            PyObject* key = now.key != nullptr ? now.key : Py_None;
            m_amended.push_back({&holder, py::reinterpret_borrow<py::object>(key), !before});
        }
        if (is_same || is_derived || !(is_import || is_bound_module)) {
            is_all = is_all && is_same;
            if (original) {
                baseline.push_back(holder.baseline[*original]);
            }
            continue;
        }
        // A new process may get a list's new member at another index, so no path leads through it.
        // It is entered all the same, and the list carries its changes.
        baseline.push_back(record(holder, now));
    }
    // What a cell has removed stays in the baseline. What the import has removed does not.
    std::vector<std::uint64_t> removed_now;
    for (std::size_t at = 0; at < seen.size(); ++at) {
        if (!is_still_there[at]) {
            removed_now.push_back((has_keys ? seen[at].key : seen[at].value).lookup());
        }
    }
    is_all = is_all && (is_import || removed_now.empty());
    std::ranges::sort(removed_now);
    for (std::size_t at = 0; at < holder.baseline.size(); ++at) {
        const state_entry& entry = holder.baseline[at];
        if (is_settled[at]) {
            continue;
        }
        const auto lookup = (has_keys ? entry.key : entry.value).lookup();
        if (!is_import || !std::ranges::binary_search(removed_now, lookup)) {
            baseline.push_back(entry);
        } else if (holder.how != access::variable && holder.how != access::context) {
            const py::object key = entry.key.object();
            m_amended.push_back({&holder, key ? key : py::none(), false});
        }
    }
    replace_baseline(holder, std::move(baseline));
    if (holder.changed && is_all) {
        note_changes(holder, live, change_mark());
    }
    return is_all;
}

void state_tracker::replace_baseline(state_holder& holder, std::vector<state_entry> baseline) {
    std::vector<const state_node*> kept;
    kept.reserve(baseline.size());
    for (const state_entry& entry : baseline) {
        for (const state_node* node : {entry.key.node(), entry.value.node()}) {
            if (node != nullptr) {
                kept.push_back(node);
            }
        }
    }
    std::ranges::sort(kept);
    for (std::size_t at = 0; at < holder.baseline.size(); ++at) {
        const auto& [key, value] = holder.baseline[at];
        for (state_node* node : {key.node(), value.node()}) {
            if (node != nullptr && !std::ranges::binary_search(kept, node)) {
                node->parents.remove(&holder);
            }
        }
        if (at >= baseline.size() || baseline[at].value.lookup() != value.lookup()) {
            holder.indexable = std::min(holder.indexable, static_cast<std::uint32_t>(at));
        }
    }
    holder.baseline = std::move(baseline);
}

state_holder* state_tracker::globals_of(py::handle module) {
    const state_node* root = m_nodes_by_address.find(module.ptr());
    const auto holder = std::ranges::find_if(m_holders, [&](const state_holder& each) {
        return each.owner == root && each.how == access::attribute;
    });
    return holder == m_holders.end() ? nullptr : &*holder;
}

void state_tracker::set_aside(py::handle module, bool is_aside) {
    if (state_holder* holder = globals_of(module)) {
        holder->is_muted = is_aside;
        // A look may have taken it off the list meanwhile, without comparing it.
        holder->is_dirty = false;
        mark_dirty(*holder);
    }
}

void state_tracker::take_as_added(py::handle module, py::handle name, py::handle value) {
    state_holder* holder = globals_of(module);
    if (m_is_busy || m_is_closed || holder == nullptr) {
        return;
    }
    // Another module may have imported the value, which must not give it a path.
    const state_node* node = m_nodes_by_address.find(value.ptr());
    if (node != nullptr && node->module == holder->owner->module) {
        disown(value);
    }
    const auto has_name = [&](const state_entry& entry) { return entry.key.matches(name.ptr()); };
    departure& changed = departure_of(*holder);
    if (const auto seen = std::ranges::find_if(changed.seen, has_name);
        seen != changed.seen.end()) {
        changed.marks.erase(changed.marks.begin() + (seen - changed.seen.begin()));
        changed.seen.erase(seen);
    }
    std::vector<state_entry> baseline = holder->baseline;
    std::erase_if(baseline, has_name);
    replace_baseline(*holder, std::move(baseline));
    holder->version = 0;
    mark_dirty(*holder);
}

} // namespace xspawn::python
