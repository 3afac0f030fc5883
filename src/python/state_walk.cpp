// The state tracker's walk through a module that has just been imported.

#include "python/cache_clearings.hpp"
#include "python/state_digest.hpp"
#include "python/state_tracker.hpp"

#include <structmember.h>

#include <algorithm>

namespace xspawn::python {
namespace {

// The global functions of an installed package are entered until it has this many entries, so that
// their attributes report changes. Beyond that, and for methods, a summary takes far less memory.
constexpr std::size_t entries_in_full = 20'000;
// How far inside tuples and closures the walk looks for something that can change.
constexpr int deepest_wrapper = 6;
// A tuple or frozenset with more members than this is searched only once, however many share it.
constexpr std::size_t most_searched_again = 50;
// The search for what a notebook's objects hold ends after so many references.
constexpr std::size_t most_foreign = 20'000;

bool is_brief(const state_module& module) {
    return !module.is_local && module.package->entries > entries_in_full;
}

bool is_code(PyObject* value) {
    return value != nullptr && (PyFunction_Check(value) || PyType_Check(value));
}

bool is_wrapper(PyObject* value) {
    return PyMethod_Check(value) || PyCFunction_Check(value) ||
           Py_IS_TYPE(value, &PyProperty_Type) || Py_IS_TYPE(value, &PyClassMethod_Type) ||
           Py_IS_TYPE(value, &PyStaticMethod_Type) ||
           std::string_view(Py_TYPE(value)->tp_name) == "method-wrapper";
}

bool has_members(PyObject* object) {
    return PyList_Check(object) || PyTuple_Check(object) || PyAnySet_Check(object) ||
           is_deque(object);
}

bool has_slots(PyTypeObject* type) {
    for (; type != nullptr; type = type->tp_base) {
        if (type->tp_members != nullptr && type->tp_members->name != nullptr) {
            return true;
        }
    }
    return false;
}

// Whether an instance has more native fields than its slots account for.
bool has_hidden_fields(const PyTypeObject* type) {
    std::size_t seen = sizeof(PyObject) + (type->tp_dictoffset > 0 ? sizeof(PyObject*) : 0);
    for (const PyTypeObject* base = type; base != nullptr; base = base->tp_base) {
        for (auto* slot = base->tp_members; slot != nullptr && slot->name != nullptr; ++slot) {
            seen += slot->type == T_OBJECT_EX || slot->type == T_OBJECT ? sizeof(PyObject*) : 0;
        }
    }
    return std::cmp_greater(type->tp_basicsize, seen);
}

} // namespace

void state_tracker::add_module(const py::str& name, PyObject* module, bool is_local) {
    const auto text = to_bytes(name);
    auto& added = m_modules.emplace_back();
    added.name = name;
    added.package = &m_packages[text.substr(0, text.find('.'))];
    added.is_local = is_local;
    added.is_machinery = !is_local && m_policy.is_machinery(name.ptr());
    if (auto* earlier = std::exchange(m_modules_by_name[text], &added)) {
        earlier->is_replaced = true;
    }
    state_node& root = *node_for(module, true);
    root.module = &added;
    root.is_root = true;
}

liveness* state_tracker::new_liveness(bool is_alive) {
    const std::size_t at = m_life_count++ % lives_in_block;
    auto& block = at == 0 ? m_lives.emplace_back() : m_lives.back();
    block.at(at) = {.checked_in = m_pass, .is_alive = is_alive};
    return &block.at(at);
}

state_node* state_tracker::node_for(PyObject* object, bool may_be_weak) {
    state_node* known = living_node(object);
    if (known != nullptr && (known->module == nullptr || !known->module->is_replaced)) {
        return known;
    }
    auto& node = m_nodes.emplace_back();
    node.address = object;
    node.is_dict = PyDict_Check(object);
    node.is_code = is_code(object);
    node.life = new_liveness(true);
    if (may_be_weak && PyType_SUPPORTS_WEAKREFS(Py_TYPE(object))) {
        node.weak = py::reinterpret_steal<py::object>(PyWeakref_NewRef(object, nullptr));
        if (!node.weak) {
            throw py::error_already_set();
        }
    } else {
        node.digest = digest_of(object);
    }
    m_nodes_by_address[object] = &node;
    return &node;
}

// A class or function is entered from its own package, so that its path starts there.
bool state_tracker::belongs_elsewhere(PyObject* module_name) const {
    if (module_name == nullptr || !PyUnicode_CheckExact(module_name)) {
        return false;
    }
    return !m_modules_by_name.contains(text_of(module_name)) &&
           PyDict_GetItem(PyImport_GetModuleDict(), module_name) != nullptr;
}

// The recorded module that has defined a function and has it under its name, or null.
const state_module* state_tracker::home_of(PyObject* function) const {
    const auto* fields = reinterpret_cast<PyFunctionObject*>(function);
    if (fields->func_module == nullptr || !PyUnicode_CheckExact(fields->func_module) ||
        !PyUnicode_CheckExact(fields->func_name)) {
        return nullptr;
    }
    PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), fields->func_module);
    if (module == nullptr || !PyModule_Check(module) ||
        PyDict_GetItem(PyModule_GetDict(module), fields->func_name) != function) {
        return nullptr;
    }
    const state_node* root = m_nodes_by_address.find(module);
    return root != nullptr && root->is_root && root->is(module) ? root->module : nullptr;
}

bool state_tracker::is_entered_function(const state_holder& parent, PyObject* value, int depth) {
    const auto* function = reinterpret_cast<PyFunctionObject*>(value);
    const state_module& module = *parent.owner->module;
    if (belongs_elsewhere(function->func_module)) {
        return false;
    }
    // Another package's function has its summary there, and its path must start there.
    if (const state_module* home = home_of(value);
        home != nullptr && home->package != module.package && !may_know(value)) {
        return false;
    }
    const bool is_global = parent.owner->is_root && depth == 0;
    if (module.is_local || (is_global && !is_brief(module)) || m_late.contains(value)) {
        return true;
    }
    // A summary covers the closure only of a function that its parent holds directly.
    if (depth > 0 && !cells_of(value).empty()) {
        return true;
    }
    const auto own_attributes = function->func_dict != nullptr ? size_of(function->func_dict) : 0;
    PyObject* wrapped = wrapped_by(value);
    return own_attributes > (wrapped != nullptr ? 1 : 0) ||
           (wrapped != nullptr && is_entered(parent, wrapped, depth + 1)) ||
           has_mutable_fields(parent, value, depth);
}

// Whether a function's defaults or its closure lead to something that may change.
bool state_tracker::has_mutable_fields(const state_holder& parent, PyObject* function, int depth) {
    std::vector<held> fields;
    read_content(access::slot, function, fields);
    std::vector<held> content;
    for (const held& field : fields) {
        read_content(PyDict_Check(field.value) ? access::item : access::members, field.value,
                     content);
        const bool is_closure = field.value == PyFunction_GET_CLOSURE(function);
        for (const held& each : content) {
            PyObject* value = is_closure ? PyCell_GET(each.value) : each.value;
            // A class that a function has made may have no other place than a closure.
            const bool is_new_class = is_closure && value != nullptr && PyType_Check(value) &&
                                      !may_know(value) && !cells_of(function).empty();
            if (value != nullptr && is_entered(parent, value, is_new_class ? 0 : depth + 1)) {
                return true;
            }
        }
    }
    return false;
}

// Whether the value may change, or leads to something that may. `depth` counts the immutable
// wrappers between the parent and the value.
bool state_tracker::is_entered(const state_holder& parent, PyObject* value, int depth) {
    if (is_atom(value) || PyModule_Check(value) || depth > deepest_wrapper) {
        return false;
    }
    // A library may have this dict from `from sys import modules`. Its changes are imports.
    if (value == PyImport_GetModuleDict()) {
        return false;
    }
    if (PyType_Check(value)) {
        auto* type = reinterpret_cast<PyTypeObject*>(value);
        return depth == 0 && PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) &&
               !PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) &&
               !belongs_elsewhere(module_of_class(type));
    }
    if (parent.owner->module->is_machinery) {
        return false;
    }
    if (PyFunction_Check(value)) {
        return is_entered_function(parent, value, depth);
    }
    if (PyCell_Check(value)) {
        return true;
    }
    const bool is_frozen =
        (PyTuple_Check(value) || PyFrozenSet_Check(value)) && Py_TYPE(value)->tp_dictoffset == 0;
    if (is_frozen || is_wrapper(value)) {
        if (size_of(value) > widest_installed || m_inert.contains(value)) {
            return false;
        }
        std::vector<held> content;
        read_content(is_frozen ? access::members : access::slot, value, content);
        const bool leads_on = std::ranges::any_of(
            content, [&](const held& inner) { return is_entered(parent, inner.value, depth + 1); });
        if (!leads_on && content.size() > most_searched_again) {
            m_inert.insert(value);
        }
        return leads_on;
    }
    return !is_namespace(value) && m_policy.treat(Py_TYPE(value)) != state_policy::treatment::leave;
}

state_entry state_tracker::record(state_holder& parent, const held& live) {
    identity key = record_key(parent, live.key);
    return {std::move(key), record_value(parent, live)};
}

// No path leads to an object that is only a dict's key, or is only inside one. It is entered all
// the same, and the dict carries its changes.
identity state_tracker::record_key(state_holder& parent, PyObject* key) {
    // A weak container's references are kept, since a later one would get a freed one's address.
    if (key == nullptr || is_plain_key(key) || (parent.is_weak() && PyWeakref_CheckRef(key))) {
        return identity::of_plain_key(key);
    }
    // A weak reference gives the key back, for a path or to tell a worker that it was removed.
    const bool is_weak = PyType_SUPPORTS_WEAKREFS(Py_TYPE(key)) && !PyFrozenSet_Check(key) &&
                         m_policy.treat(Py_TYPE(key)) != state_policy::treatment::opaque;
    const bool may_change = parent.how == access::item && !is_code(key) &&
                            !m_foreign.contains(key) && is_entered(parent, key, 0);
    if (!is_weak && !may_change) {
        return identity::of_digest(key);
    }
    state_node& node = *node_for(key, is_weak);
    if (may_change) {
        node.parents.add(&parent);
    }
    if (may_change && node.module == nullptr) {
        node.position = static_cast<std::uint32_t>(parent.baseline.size());
        enter(node, *parent.owner->module);
    }
    return identity::of_node(&node);
}

identity state_tracker::record_value(state_holder& parent, const held& live) {
    PyObject* value = live.value;
    if (parent.is_weak() && PyWeakref_CheckRef(value)) {
        return identity::of_plain_key(value);
    }
    const bool is_own =
        parent.how == access::attribute &&
        (m_policy.is_bookkeeping(live.key) ||
         (parent.owner->is_weak_container && value == references_in(parent.owner->address)));
    // A worker's import of an installed module may not find the object, as a template's cannot.
    const bool is_unreachable = !parent.owner->module->is_local && m_foreign.contains(value) &&
                                living_node(value) == nullptr;
    if (is_own || parent.is_of_nature || is_unreachable) {
        return identity::of_value(value);
    }
    if (!is_entered(parent, value, 0)) {
        summarise(parent, value);
        return identity::of_value(value);
    }
    // numpy refuses to resize an array, and torch to swap a tensor, that has a weak reference.
    const bool is_opaque = m_policy.treat(Py_TYPE(value)) == state_policy::treatment::opaque;
    state_node& node = *node_for(value, !is_opaque);
    node.parents.add(&parent);
    if (node.module != nullptr) {
        return identity::of_node(&node);
    }
    node.position = static_cast<std::uint32_t>(parent.baseline.size());
    node.is_foreign = m_foreign.contains(value);
    enter(node, *parent.owner->module);
    if (PyFunction_Check(value)) {
        if (node.module->is_local || m_late.contains(value) ||
            has_mutable_fields(parent, value, 0)) {
            enter_fields(node);
        } else {
            summarise(parent, value);
        }
    }
    return identity::of_node(&node);
}

void state_tracker::enter(state_node& node, state_module& module) {
    node.module = &module;
    PyObject* object = node.address;
    if (node.is_code) {
        add_holder(node, access::attribute);
    } else if (PyCell_Check(object)) {
        add_holder(node, access::variable);
    } else if (PyContextVar_CheckExact(object)) {
        add_holder(node, access::context);
    } else if (is_wrapper(object)) {
        add_holder(node, access::slot);
    } else {
        enter_instance(node);
    }
}

void state_tracker::enter_fields(state_node& function) {
    function.has_fields = true;
    add_holder(function, access::slot);
}

void state_tracker::enter_instance(state_node& node) {
    PyObject* object = node.address;
    PyTypeObject* type = Py_TYPE(object);
    const state_module& module = *node.module;
    const bool is_too_large =
        size_of(object) > (module.is_local ? widest_local : widest_installed) ||
        module.entries > (module.is_local ? most_entries_local : most_entries_installed);
    if (is_too_large || m_policy.treat(type) == state_policy::treatment::opaque) {
        node.is_opaque = true;
        module.package->opaque.push_back({&node, digest_of_memory(object)});
        return;
    }
    if (m_policy.treat(type) == state_policy::treatment::weak) {
        enter_weak_container(node);
        return;
    }
    if (PyDict_Check(object) || type == &PyDictProxy_Type) {
        add_holder(node, access::item);
    } else if (has_members(object)) {
        add_holder(node, access::members);
    } else if (is_lru_cache(object)) {
        add_holder(node, access::cached);
    } else if (!node.weak && has_hidden_fields(type)) {
        node.has_hidden_fields = true;
        node.parents[0]->holds_hidden_fields = true;
    }
    if (type->tp_dictoffset != 0 || derives_from(type, "_thread._local")) {
        add_holder(node, access::attribute);
    }
    if (has_slots(type) && !PyTuple_Check(object)) {
        add_holder(node, access::slot);
    }
}

void state_tracker::enter_weak_container(state_node& node) {
    node.is_weak_container = true;
    if (PyObject* references = references_in(node.address)) {
        add_holder(node, PyDict_Check(references) ? access::item : access::members);
    }
    const bool is_subclass = !m_policy.is_machinery(module_of_class(Py_TYPE(node.address)));
    if (is_subclass) {
        add_holder(node, access::attribute);
    }
}

state_holder& state_tracker::new_holder(state_node& node, access how) {
    state_holder& holder = m_holders.emplace_back();
    holder.owner = &node;
    holder.how = how;
    holder.life = new_liveness(false);
    return holder;
}

void state_tracker::add_holder(state_node& node, access how) {
    state_holder& holder = new_holder(node, how);
    holder.is_by_thread =
        how == access::context ||
        (how == access::attribute && derives_from(Py_TYPE(node.address), "_thread._local"));
    PyObject* container = container_of(holder);
    holder.life->is_alive = container != nullptr;
    holder.is_muted = container == nullptr;
    if (container == nullptr) {
        return;
    }
    const bool is_fixed =
        PyTuple_Check(container) || PyFrozenSet_Check(container) || is_wrapper(container);
    const bool reports_all =
        dicts_report && holder.has_dict() && !PyODict_Check(container) && !holder.is_of_instance();
    if (!is_fixed && !reports_all) {
        start_polling(holder);
        if (how == access::members) {
            m_collections.push_back(&holder);
        }
    }
    const std::size_t size = size_of(container);
    node.module->entries += size;
    node.module->package->entries += size;
    m_unentered.push_back({&holder, py::reinterpret_borrow<py::object>(container)});
}

// The walk is breadth first, so that an object gets its shortest path.
void state_tracker::descend() {
    std::vector<held> live;
    for (; !m_unentered.empty(); m_unentered.pop_front()) {
        state_holder& holder = *m_unentered.front().holder;
        PyObject* container = m_unentered.front().container.ptr();
        holder.read(container, live);
        blank_out_changes(holder, live);
        if (holder.has_dict()) {
            holder.version = version_of(container);
        } else if (holder.how == access::cached) {
            holder.version = clearings_of(container);
        }
        // A set has another order in each process.
        holder.indexable = PyAnySet_Check(container) ? 0 : static_cast<std::uint32_t>(live.size());
        holder.baseline.reserve(live.size());
        for (const held& entry : live) {
            holder.baseline.push_back(record(holder, entry));
        }
    }
}

void state_tracker::set_foreign(const py::list& objects) {
    // Dropping these may run a finalizer, and with it another import. So they go at the very end.
    const auto earlier = std::exchange(m_foreign, {});
    std::vector<PyObject*> found;
    const visitproc note = [](PyObject* object, void* list) {
        auto& all = *static_cast<std::vector<PyObject*>*>(list);
        all.push_back(object);
        return all.size() < most_foreign ? 0 : 1;
    };
    for (const auto& each : objects) {
        found.push_back(each.ptr());
    }
    // The search is breadth first, and `note` appends to the list.
    for (std::size_t at = 0; at < found.size(); ++at) {
        PyObject* object = found[at];
        if (is_atom(object) || PyModule_Check(object) ||
            !m_foreign.emplace(object, py::reinterpret_borrow<py::object>(object)).second) {
            continue;
        }
        const bool is_leaf = is_code(object) || may_know(object) || PyObject_IS_GC(object) == 0;
        if (!is_leaf && found.size() < most_foreign) {
            Py_TYPE(object)->tp_traverse(object, note, static_cast<void*>(&found));
        }
    }
}

py::list state_tracker::absorb(const py::list& modules, const packages& polled,
                               bool polls_collections) {
    py::list effects;
    if (m_is_busy || m_is_closed) {
        return effects;
    }
    const pass running(*this, true);
    choose_polled(polled, polls_collections);
    std::vector<state_node*> roots;
    for (const auto& each : modules) {
        const auto [name, module, is_local] = each.cast<std::tuple<py::str, py::object, bool>>();
        const state_node* known = living_node(module.ptr());
        if (known == nullptr || !known->is_root || known->module->is_replaced) {
            add_module(name, module.ptr(), is_local);
            roots.push_back(living_node(module.ptr()));
        }
    }
    // New modules come first: an object that one of them has registered elsewhere is theirs.
    for (state_node* root : roots) {
        add_holder(*root, access::attribute);
        descend();
    }
    compare_all();
    descend();
    for (const auto& [holder, key, is_new] : std::exchange(m_amended, {})) {
        if (const py::object path = path_to(*holder->owner); !path.is_none()) {
            effects.append(py::make_tuple(path[py::int_(0)], path[py::int_(1)], kind_of(*holder),
                                          key, is_new));
        }
    }
    return effects;
}

} // namespace xspawn::python
