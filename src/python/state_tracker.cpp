// The state tracker's comparison of live containers with their baseline.

#include "python/state_tracker.hpp"

#include "python/cache_clearings.hpp"
#include "python/state_digest.hpp"

#include <algorithm>

namespace xspawn::python {
namespace {

// A container that has grown by more than this is no longer compared entry by entry.
constexpr std::size_t most_growth = 10'000;
// A chain of containers that is longer than this, with no dict or instance in it, counts as gone.
constexpr int longest_chain = 200;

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

// Lists, sorted, the nodes of a baseline that its container no longer holds. `is_present` tells
// which entries' keys are still there, and `kept` has the nodes of the values that are.
std::vector<const state_node*> lost_nodes(const std::vector<state_entry>& baseline,
                                          const std::vector<bool>& is_present,
                                          std::vector<const state_node*> kept) {
    std::ranges::sort(kept);
    std::vector<const state_node*> lost;
    const auto note = [&](const state_node* node) {
        if (node != nullptr && !std::ranges::binary_search(kept, node)) {
            lost.push_back(node);
        }
    };
    for (std::size_t at = 0; at < baseline.size(); ++at) {
        note(baseline[at].value.node());
        // A key with a weak reference needs no container to vouch that it is alive.
        const state_node* key = baseline[at].key.node();
        if (key != nullptr && !key->weak && !is_present[at]) {
            note(key);
        }
    }
    std::ranges::sort(lost);
    return lost;
}

// Polling spends its time waiting for memory, since each holder leads to several scattered records.
// These are fetched in stages, a few holders ahead. To prefetch a stale address is harmless.
void prefetch_after(const std::vector<state_holder*>& polled, std::size_t at) {
    constexpr std::size_t stage = 6;
    if (at + (3 * stage) >= polled.size()) {
        return;
    }
    const state_holder* furthest = polled[at + (3 * stage)];
    __builtin_prefetch(furthest);
    __builtin_prefetch(&furthest->how);
    const state_holder& middle = *polled[at + (2 * stage)];
    __builtin_prefetch(middle.owner);
    __builtin_prefetch(&middle.owner->is_dict);
    __builtin_prefetch(middle.baseline.data());
    const state_holder& nearest = *polled[at + stage];
    __builtin_prefetch(nearest.owner->address);
    __builtin_prefetch(nearest.owner->weak.ptr());
    if (!nearest.baseline.empty()) {
        __builtin_prefetch(nearest.baseline.front().value.node());
    }
}

const std::vector<state_entry>& last_seen(const state_holder& holder) {
    return holder.changed ? holder.changed->seen : holder.baseline;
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
    const std::vector<state_entry>& seen = last_seen(holder);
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

state_tracker::pass::pass(state_tracker& tracker, bool is_import) : m_tracker(tracker) {
    tracker.m_is_busy = true;
    tracker.m_is_import = is_import;
    tracker.m_depth = 0;
    ++tracker.m_pass;
}

state_tracker::pass::~pass() {
    m_tracker.m_unentered.clear();
    m_tracker.m_amended.clear();
    m_tracker.m_late.clear();
    m_tracker.m_inert.clear();
    m_tracker.m_chosen.clear();
    m_tracker.m_policy.forget_classes();
    m_tracker.m_is_busy = false;
}

state_tracker::state_tracker(const py::object& policy)
    : m_policy(policy), m_thread(PyThread_get_thread_ident()) {
    listen_to_dicts(this);
    count_cache_clearings();
}

state_tracker::~state_tracker() {
    close();
}

void state_tracker::close() {
    if (!std::exchange(m_is_closed, true)) {
        listen_to_dicts(nullptr);
    }
}

void state_tracker::on_dict_event(PyObject* dict, bool is_freed) noexcept {
    state_holder* holder = m_holders_by_dict.find(dict);
    if (holder == nullptr) {
        return;
    }
    if (is_freed) {
        holder->dict = nullptr;
        m_holders_by_dict.forget(dict);
        // A new dict may get this one's address and place, and would not report that.
        if (!std::exchange(holder->was_freed, true)) {
            holder->owner->module->package->polled.push_back(holder);
        }
    }
    if (!std::exchange(holder->is_dirty, true)) {
        m_dirty.push_back(holder);
    }
}

state_node* state_tracker::living_node(PyObject* object) {
    state_node* node = m_nodes_by_address.find(object);
    return node != nullptr && node->is(object) && is_alive(*node) ? node : nullptr;
}

bool state_tracker::is_alive(state_node& node) {
    if (node.weak) {
        return !node.was_freed();
    }
    if (node.life->checked_in == m_pass) {
        return node.life->is_alive;
    }
    if (node.is_dict) {
        const state_holder* holder = m_holders_by_dict.find(node.address);
        if (holder != nullptr && holder->owner == &node) {
            return true; // It would have reported its end.
        }
    }
    if (m_depth >= longest_chain) {
        return false;
    }
    // This answer ends a cycle of containers that hold each other.
    node.life->checked_in = m_pass;
    node.life->is_alive = false;
    ++m_depth;
    // Refreshing a parent during an import may add parents, so this goes by index.
    for (std::size_t at = 0; at < node.parents.size() && !node.life->is_alive; ++at) {
        state_holder& parent = *node.parents[at];
        const bool is_current = refresh(parent);
        const departure* changed = parent.changed.get();
        const bool is_lost =
            changed != nullptr &&
            (changed->is_overgrown || std::ranges::binary_search(changed->lost, &node));
        const bool is_parent = at < node.parents.size() && node.parents[at] == &parent;
        node.life->is_alive = is_current && is_parent && !is_lost;
        if (!is_parent) {
            --at; // An import has dropped the node from that parent.
        }
    }
    --m_depth;
    return node.life->is_alive;
}

// Returns the live container, or null if it is gone or belongs to another thread.
PyObject* state_tracker::container_of(state_holder& holder) {
    if (holder.dict != nullptr) {
        return holder.dict;
    }
    const bool is_hidden = holder.is_by_thread && PyThread_get_thread_ident() != m_thread;
    if (is_hidden || !is_alive(*holder.owner)) {
        return nullptr;
    }
    PyObject* container = holder.owner->address;
    if (holder.how == access::attribute) {
        container = attributes_of(container);
    } else if (holder.is_weak()) {
        container = references_in(container);
        if (container == nullptr || PyDict_Check(container) != holder.has_dict()) {
            return nullptr;
        }
    } else if (Py_IS_TYPE(container, &PyDictProxy_Type)) {
        container = first_referent(container);
    }
    if (!holder.has_dict()) {
        return container;
    }
    if (container == nullptr || !PyDict_Check(container)) {
        return nullptr;
    }
    if constexpr (dicts_report) {
        // A dict that two objects share, as their attributes or otherwise, belongs to the first.
        state_holder*& known = m_holders_by_dict[container];
        if (known != nullptr) {
            if (!known->owner->module->is_replaced) {
                return nullptr;
            }
            known->dict = nullptr;
        }
        known = &holder;
        holder.dict = container;
        watch(container);
    }
    return container;
}

// Brings the holder up to date, once in each pass. Returns whether its container is alive.
bool state_tracker::refresh(state_holder& holder) {
    if (holder.life->checked_in == m_pass) {
        return holder.life->is_alive;
    }
    holder.life->checked_in = m_pass;
    holder.life->is_alive = false;
    if (holder.is_muted || holder.owner->module->is_replaced) {
        return false;
    }
    const bool has_reported = holder.dict != nullptr && !holder.is_dirty;
    PyObject* container = container_of(holder);
    if (holder.is_dirty) {
        holder.is_dirty = false; // A needless write would cost a page fault after a fork.
    }
    if (container == nullptr) {
        return false;
    }
    bool is_unchanged = has_reported;
    if (!dicts_report && holder.has_dict()) {
        is_unchanged =
            std::exchange(holder.version, version_of(container)) == version_of(container);
    }
    // An OrderedDict can change its order without a change to the dict behind it.
    if (!is_unchanged || (holder.has_dict() && PyODict_Check(container))) {
        compare(holder, container);
    }
    holder.life->is_alive = true;
    return true;
}

void state_tracker::compare(state_holder& holder, PyObject* container) {
    const bool can_grow = holder.has_dict() || holder.how == access::members;
    const bool is_overgrown = can_grow && size_of(container) > holder.baseline.size() + most_growth;
    const bool was_overgrown = holder.changed && holder.changed->is_overgrown;
    const bool was_cleared =
        holder.how == access::cached && holder.version != clearings_of(container);
    if (was_cleared) {
        holder.version = clearings_of(container);
    }
    if (!is_overgrown) {
        holder.read(container, m_scratch);
        if (!was_overgrown && !was_cleared && holds_exactly(last_seen(holder), m_scratch)) {
            return;
        }
    }
    holder.has_stale_summaries = true;
    // Recording an import's changes may compare other holders, which use the scratch list too.
    const std::vector<held> live = is_overgrown ? std::vector<held>() : m_scratch;
    // A container that was not polled before the import may hold a cell's change.
    state_package& package = *holder.owner->module->package;
    const bool is_import = m_is_import && (holder.dict != nullptr || package.polled_in == m_pass);
    if (!is_overgrown && !was_overgrown && (is_import || holder.owner->is_root) &&
        amend(holder, live, is_import)) {
        return;
    }
    departure& changed = departure_of(holder);
    // A list cannot report a change, so one that is too long to compare keeps its first mark.
    if (!(is_overgrown && was_overgrown && !holder.has_dict())) {
        note_changes(holder, live, next_mark());
        package.serial = m_serial;
        holder.owner->has_changed = true;
    }
    changed.is_overgrown = is_overgrown;
}

departure& state_tracker::departure_of(state_holder& holder) {
    if (!holder.changed) {
        holder.changed = std::make_unique<departure>();
        holder.changed->seen = holder.baseline;
        holder.changed->marks.resize(holder.baseline.size());
        m_departed.push_back(&holder);
    }
    return *holder.changed;
}

// Makes `live` what has been seen. What differs from the last look gets the mark.
void state_tracker::note_changes(state_holder& holder, const std::vector<held>& live,
                                 change_mark mark) {
    departure& changed = *holder.changed;
    entry_index in_seen(changed.seen, holder.has_keys());
    entry_index in_baseline(holder.baseline, holder.has_keys());
    std::vector<state_entry> seen;
    std::vector<change_mark> marks;
    std::vector<const state_node*> kept;
    std::vector<bool> is_present(holder.baseline.size());
    std::size_t next_seen = 0;
    std::size_t next_baseline = 0;
    std::size_t survivors = 0;
    for (const held& now : live) {
        const auto before = in_seen.find(now, next_seen);
        const auto original = in_baseline.find(now, next_baseline);
        next_seen = before ? *before + 1 : next_seen;
        next_baseline = original ? *original + 1 : next_baseline;
        survivors += before ? 1 : 0;
        if (original) {
            is_present[*original] = true;
        }
        const bool is_same = before && changed.seen[*before].value.matches(now.value);
        marks.push_back(is_same ? changed.marks[*before] : mark);
        if (original && holder.baseline[*original].value.matches(now.value)) {
            seen.push_back(holder.baseline[*original]);
            kept.push_back(seen.back().value.node());
        } else {
            seen.push_back({identity::of_value(now.key), identity::of_value(now.value)});
        }
    }
    const auto lost_before =
        std::exchange(changed.lost, lost_nodes(holder.baseline, is_present, std::move(kept)));
    m_displacements += changed.lost != lost_before ? 1 : 0;
    if (survivors < changed.seen.size() && mark.serial != 0) {
        changed.latest_removal = mark;
    }
    changed.seen = std::move(seen);
    changed.marks = std::move(marks);
    changed.latest = mark.serial != 0 ? mark : changed.latest;
}

// Moves into the baseline what an import has changed since the last look, and outside an import
// the submodules that Python has bound. Returns whether that is all that has changed.
bool state_tracker::amend(state_holder& holder, const std::vector<held>& live, bool is_import) {
    const bool has_keys = holder.has_keys();
    const std::vector<state_entry>& seen = last_seen(holder);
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
        // A new process may get such a member at another index, so no path leads through it. In
        // a local module it is entered all the same, and the list carries its changes.
        const bool is_tracked = holder.how != access::members || holder.owner->module->is_local;
        baseline.push_back(is_tracked ? record(holder, now)
                                      : state_entry{identity(), identity::of_value(now.value)});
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

void state_tracker::choose_polled(const packages& polled) {
    if (!polled) {
        for (auto& [name, package] : m_packages) {
            package.polled_in = m_pass;
            m_chosen.push_back(&package);
        }
        return;
    }
    for (const auto& name : *polled) {
        if (const auto found = m_packages.find(name); found != m_packages.end()) {
            found->second.polled_in = m_pass;
            m_chosen.push_back(&found->second);
        }
    }
}

void state_tracker::compare_all() {
    for (state_holder* holder : std::exchange(m_dirty, {})) {
        refresh(*holder);
    }
    for (state_package* package : m_chosen) {
        // An import's changes may add holders to the list, so this goes by index.
        for (std::size_t at = 0; at < package->polled.size(); ++at) {
            prefetch_after(package->polled, at);
            refresh(*package->polled[at]);
        }
        poll_summaries(*package);
    }
}

void state_tracker::look(const packages& polled, std::uint32_t moment) {
    if (m_is_busy || m_is_closed) {
        return;
    }
    const pass running(*this, false);
    m_moment = moment;
    choose_polled(polled);
    compare_all();
}

void state_tracker::look_at_classes(const packages& polled, std::uint32_t moment) {
    if (m_is_busy || m_is_closed) {
        return;
    }
    const pass running(*this, false);
    m_moment = moment;
    choose_polled(polled);
    for (const state_package* package : m_chosen) {
        for (std::size_t at = 0; at < package->classes.size(); ++at) {
            prefetch_after(package->classes, at);
            refresh(*package->classes[at]);
        }
    }
}

void state_tracker::take_as_added(py::handle module, py::handle name, py::handle value) {
    const state_node* root = m_nodes_by_address.find(module.ptr());
    const auto holder = std::ranges::find_if(m_holders, [&](const state_holder& each) {
        return each.owner == root && each.how == access::attribute;
    });
    if (m_is_busy || m_is_closed || holder == m_holders.end()) {
        return;
    }
    // Another module may have imported the value, which must not give it a path.
    const state_node* node = m_nodes_by_address.find(value.ptr());
    if (node != nullptr && node->module == root->module) {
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
    if (!std::exchange(holder->is_dirty, true)) {
        m_dirty.push_back(&*holder);
    }
}

void state_tracker::mute(std::size_t number) {
    m_departed.at(number)->is_muted = true;
}

} // namespace xspawn::python
