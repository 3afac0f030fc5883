// The paths by which a new process finds its own of the state tracker's objects, and the containers
// that carry the changes of objects without one.

#include "python/state_digest.hpp"
#include "python/state_tracker.hpp"

#include <algorithm>

namespace xspawn::python {
namespace {

constexpr std::size_t longest_search = 200;

// Finds the key in a dict that an entry of its baseline stands for. It is null if there is none.
PyObject* live_key(PyObject* dict, const identity& key, std::size_t position) {
    PyObject* found = nullptr;
    // In a dict that has lost no key, the search succeeds at its first step.
    for (auto at : {static_cast<Py_ssize_t>(position), Py_ssize_t{0}}) {
        while (PyDict_Next(dict, &at, &found, nullptr) != 0) {
            if (key.matches(found)) {
                return found;
            }
        }
    }
    return nullptr;
}

// Whether the container can be sent whole, or else be reported, as a frozenset is.
bool can_carry(const state_holder& holder) {
    if (holder.how == access::members) {
        return !PyTuple_Check(holder.owner->address);
    }
    return holder.has_dict() || holder.how == access::cached;
}

} // namespace

// The key by which a new process finds this entry of the holder's baseline. It is null if there is
// none.
py::object state_tracker::key_of(state_holder& holder, std::size_t position) {
    if (holder.how == access::members) {
        return position < holder.indexable ? py::object(py::int_(position)) : py::object();
    }
    if (holder.is_weak()) {
        return {}; // Which entries it has depends on what has happened in the process.
    }
    if (!holder.has_keys()) {
        return py::none();
    }
    const identity key = holder.baseline[position].key;
    if (py::object known = key.object(); known || holder.how != access::item) {
        return known;
    }
    // The graph has only a digest of a key such as `(int, str)`, but the dict may still have it.
    PyObject* dict = refresh(holder) ? container_of(holder) : nullptr;
    return py::reinterpret_borrow<py::object>(dict != nullptr ? live_key(dict, key, position)
                                                              : nullptr);
}

py::object state_tracker::key_to(state_holder& holder, const state_node& node) {
    if (holder.how == access::members && holder.indexable == 0) {
        return {};
    }
    const std::vector<state_entry>& entries = holder.baseline;
    if (node.position < entries.size() && entries[node.position].value.node() == &node) {
        return key_of(holder, node.position);
    }
    if (node.position < entries.size() && entries[node.position].key.node() == &node &&
        node.parents.size() == 1) {
        return {};
    }
    const auto entry = std::ranges::find(entries, &node,
                                         [](const state_entry& each) { return each.value.node(); });
    return entry == entries.end()
               ? py::object()
               : key_of(holder, static_cast<std::size_t>(entry - entries.begin()));
}

// A key in a path travels too, and must arrive equal to the worker's own. One that has a path of
// its own needs a path without such keys, or else the two searches could recurse for ever.
bool state_tracker::is_usable_key(py::handle key, path_search& search) {
    PyObject* object = key.ptr();
    if (is_atom(object) || PyType_Check(object) || PyFunction_Check(object)) {
        return true;
    }
    const bool is_frozen = PyTuple_Check(object) || PyFrozenSet_Check(object);
    if (is_frozen) {
        std::vector<held> members;
        read_content(access::members, object, members);
        const auto is_usable = [&](const held& each) { return is_usable_key(each.value, search); };
        if (std::ranges::all_of(members, is_usable)) {
            return true;
        }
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
    if (is_frozen) {
        return false;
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

void state_tracker::disown(py::handle object) {
    state_node* node = m_nodes_by_address.find(object.ptr());
    if (!m_is_busy && node != nullptr && node->is(object.ptr())) {
        node->parents = {};
    }
}

// Lists the nearest containers that have a path and still lead to a node without one, such as a
// member of a set. The search leaves out the nodes that are in `searched`, and adds its own.
std::vector<state_holder*> state_tracker::carriers_of(state_node& node, node_set& searched) {
    std::vector<state_holder*> carriers;
    std::vector<state_node*> pending{&node};
    while (!pending.empty()) {
        state_node* child = pending.back();
        pending.pop_back();
        if (!searched.insert(child).second) {
            continue;
        }
        for (std::size_t at = 0; at < child->parents.size(); ++at) {
            state_holder& parent = *child->parents[at];
            if (!refresh(parent) ||
                (parent.changed && std::ranges::binary_search(parent.changed->lost, child))) {
                continue;
            }
            if (searched.contains(parent.owner) || path_to(*parent.owner).is_none()) {
                pending.push_back(parent.owner);
            } else if (can_carry(parent)) {
                carriers.push_back(&parent);
            }
        }
    }
    return carriers;
}

void state_tracker::make_carrier(state_holder& holder, change_mark mark) {
    departure& changed = departure_of(holder);
    changed.is_carrier = true;
    changed.latest = std::ranges::max(changed.latest, mark, {}, &change_mark::serial);
}

void state_tracker::carry(py::handle object) {
    if (m_is_busy || m_is_closed) {
        return;
    }
    const pass running(*this, false);
    state_node* node = living_node(object.ptr());
    if (node == nullptr) {
        return;
    }
    // Without a digest, the object is not known to have changed, and must not be reported.
    const bool is_known = digest_of_memory(object.ptr()).has_value();
    node_set searched;
    for (state_holder* carrier : carriers_of(*node, searched)) {
        if (is_known || carrier->how != access::members ||
            !PyFrozenSet_Check(carrier->owner->address)) {
            make_carrier(*carrier, next_mark());
        }
    }
}

} // namespace xspawn::python
