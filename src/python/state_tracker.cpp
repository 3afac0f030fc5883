// The state tracker's comparison of live containers with their baseline.

#include "python/state_tracker.hpp"

#include "python/cache_clearings.hpp"
#include "python/prefetch.hpp"
#include "python/state_digest.hpp"

#include <algorithm>

namespace xspawn::python {
namespace {

// A container that has grown by more than this is no longer compared entry by entry.
constexpr std::size_t most_growth = 10'000;
// A chain of containers that is longer than this, with no dict or instance in it, counts as gone.
constexpr int longest_chain = 200;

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

// Tells each value that a holder has lost of that.
void note_displacements(const state_holder& holder) {
    for (const state_entry& entry : holder.baseline) {
        state_node* node = entry.value.node();
        if (std::ranges::binary_search(holder.changed->lost, node)) {
            node->note_displacement();
        }
    }
}

// Polling spends its time waiting for memory, since each holder leads to several scattered records.
// These are fetched in stages, a few holders ahead.
void prefetch_after(const std::vector<state_holder*>& polled, std::size_t at) {
    constexpr std::size_t stage = 6;
    if (at + (3 * stage) >= polled.size()) {
        return;
    }
    const state_holder* furthest = polled[at + (3 * stage)];
    prefetch(furthest);
    prefetch(&furthest->how);
    const state_holder& middle = *polled[at + (2 * stage)];
    prefetch(middle.owner);
    prefetch(&middle.owner->is_dict);
    prefetch(middle.baseline.data());
    const state_holder& nearest = *polled[at + stage];
    prefetch(nearest.owner->address);
    prefetch(nearest.owner->weak.ptr());
    if (!nearest.baseline.empty()) {
        prefetch(nearest.baseline.front().value.node());
    }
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
    m_tracker.m_polls_collections = false;
    m_tracker.m_is_busy = false;
}

state_tracker::state_tracker(const py::object& policy)
    : m_policy(policy), m_thread(PyThread_get_thread_ident()) {
    listen_to_dicts(this);
    listen_to_types(this);
    count_cache_clearings();
}

state_tracker::~state_tracker() {
    close();
}

void state_tracker::close() {
    if (!std::exchange(m_is_closed, true)) {
        listen_to_dicts(nullptr);
        listen_to_types(nullptr);
    }
}

void state_tracker::on_dict_event(PyObject* dict, PyObject* key, bool is_freed) noexcept {
    state_holder* holder = m_holders_by_dict.find(dict);
    if (holder == nullptr) {
        return;
    }
    if (holder->holds_hidden_fields && key != nullptr && PyUnicode_CheckExact(key)) {
        if (state_node* node = m_nodes_by_address.find(PyDict_GetItem(dict, key))) {
            node->note_displacement();
        }
    }
    if (is_freed) {
        detach_dict(*holder);
    }
    mark_dirty(*holder);
}

void state_tracker::start_polling(state_holder& holder) {
    if (!std::exchange(holder.is_polled, true)) {
        holder.owner->module->package->polled.push_back(&holder);
    }
}

void state_tracker::detach_dict(state_holder& holder) {
    m_holders_by_dict.forget(std::exchange(holder.dict, nullptr));
    holder.has_lost_dict = true;
    // A new dict may get this one's address and place, and would not report that.
    start_polling(holder);
}

int state_tracker::on_type_change(PyObject* object, const std::function<int()>& assign) noexcept {
    state_node* node = m_nodes_by_address.find(object);
    if (node == nullptr || node->module == nullptr || node->is_opaque || !node->is(object)) {
        return assign();
    }
    state_holder*& holder = m_holders_of_natures[node];
    if (holder == nullptr) {
        // This is the first change, so the object is still what its import made it.
        holder = &new_holder(*node, access::slot);
        holder->is_of_nature = true;
        holder->life->is_alive = true;
        std::vector<held> content;
        holder->read(object, content);
        for (const auto& [name, value] : content) {
            holder->baseline.push_back({identity::of_plain_key(name), identity::of_value(value)});
        }
    }
    const int result = assign();
    if (!node->weak) {
        node->digest = digest_of(object);
    }
    mark_dirty(*holder);
    return result;
}

void state_tracker::mark_dirty(state_holder& holder) {
    if (!std::exchange(holder.is_dirty, true)) {
        m_dirty.push_back(&holder);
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
                // One that was given the dict later has changed, and is compared at each poll.
                return holder.has_lost_dict && holder.is_of_instance() ? container : nullptr;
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
    if (holder.dict != nullptr && holder.is_of_instance() && is_alive(*holder.owner) &&
        present_dict_of(holder.owner->address) != holder.dict) {
        detach_dict(holder);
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
        if (!was_overgrown && !was_cleared && holds_exactly(holder.last_seen(), m_scratch)) {
            return;
        }
    }
    holder.has_stale_summaries = true;
    // Recording an import's changes may compare other holders, which use the scratch list too.
    const std::vector<held> live = is_overgrown ? std::vector<held>() : m_scratch;
    // A container that was not polled before the import may hold a cell's change.
    state_package& package = *holder.owner->module->package;
    const bool reports = holder.dict != nullptr || holder.is_of_nature;
    const bool is_polled =
        package.polled_in == m_pass || (m_polls_collections && holder.how == access::members);
    const bool is_import = m_is_import && (reports || is_polled);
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
    if (holder.holds_hidden_fields) {
        note_displacements(holder);
    }
    m_displacements += changed.lost != lost_before ? 1 : 0;
    if (survivors < changed.seen.size() && mark.serial != 0) {
        changed.latest_removal = mark;
    }
    changed.seen = std::move(seen);
    changed.marks = std::move(marks);
    changed.latest = mark.serial != 0 ? mark : changed.latest;
}

void state_tracker::choose_polled(const packages& polled, bool polls_collections) {
    m_polls_collections = polls_collections && polled;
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
    for (std::size_t at = 0; m_polls_collections && at < m_collections.size(); ++at) {
        prefetch_after(m_collections, at);
        refresh(*m_collections[at]);
    }
}

void state_tracker::look(const packages& polled, std::uint32_t moment, bool polls_collections) {
    if (m_is_busy || m_is_closed) {
        return;
    }
    const pass running(*this, false);
    m_moment = moment;
    choose_polled(polled, polls_collections);
    compare_all();
}

void state_tracker::mute(std::size_t number) {
    m_departed.at(number)->is_muted = true;
}

} // namespace xspawn::python
