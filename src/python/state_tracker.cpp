#include "python/state_tracker.hpp"

#include "python/dict_watch.hpp"

#include <algorithm>
#include <array>
#include <span>

namespace xspawn::python {
namespace {

// How far a walk goes from a module, and the most items of a container that it enters or copies.
constexpr int deepest_installed = 6;
constexpr int deepest_local = 12;
constexpr std::size_t widest_installed = 1000;
constexpr std::size_t widest_local = 10'000;
constexpr std::size_t largest_copied = 100'000;

constexpr std::array access_names{"attribute", "item",    "members", "slot",
                                  "variable",  "context", "opaque"};

bool is_dict(const state_node& node) {
    return node.how == access::attribute || node.how == access::item;
}

bool is_special(PyObject* name) {
    return PyUnicode_Check(name) && PyUnicode_GET_LENGTH(name) > 4 &&
           PyUnicode_READ_CHAR(name, 0) == '_' && PyUnicode_READ_CHAR(name, 1) == '_';
}

bool is_inert(PyObject* value) {
    return value == Py_None || PyUnicode_CheckExact(value) || PyLong_CheckExact(value) ||
           PyBool_Check(value) || PyFloat_CheckExact(value) || PyBytes_CheckExact(value) ||
           PyCFunction_Check(value) || PyModule_Check(value) || PyFrozenSet_Check(value);
}

bool is_deque(PyObject* value) {
    return std::string_view(Py_TYPE(value)->tp_name) == "collections.deque";
}

py::object dict_of(PyObject* object) {
    auto* dict = PyObject_GenericGetDict(object, nullptr);
    if (dict == nullptr) {
        PyErr_Clear();
    }
    return py::reinterpret_steal<py::object>(dict);
}

py::tuple path(const state_node& node) {
    py::list steps;
    const auto* at = &node;
    for (; at->parent != nullptr; at = at->parent) {
        steps.insert(0,
                     py::make_tuple(access_names.at(static_cast<int>(at->parent->how)), at->key));
    }
    return py::make_tuple(at->key, py::tuple(steps));
}

// The keys whose values differ, each with the old and the new value.
py::list differences(const std::vector<held>& before, const std::vector<held>& now,
                     const py::object& absent, bool order_counts) {
    const auto [old, fresh] = std::ranges::mismatch(before, now, [](const held& a, const held& b) {
        return a.key.is(b.key) && a.value.is(b.value);
    });
    std::unordered_map<PyObject*, const held*> left;
    for (auto at = old; at != before.end(); ++at) {
        left.emplace(at->key.ptr(), &*at);
    }
    py::list bound;
    const held* furthest = before.data();
    for (auto at = fresh; at != now.end(); ++at) {
        const auto was = left.extract(at->key.ptr());
        // One that is out of its order has been removed and put again.
        const bool is_new = was.empty() || (order_counts && was.mapped() < furthest);
        furthest = was.empty() ? before.data() + before.size() : std::max(furthest, was.mapped());
        if (is_new || !was.mapped()->value.is(at->value)) {
            bound.append(py::make_tuple(at->key, is_new ? absent : was.mapped()->value, at->value));
        }
    }
    py::list all;
    for (auto at = old; at != before.end(); ++at) {
        if (left.contains(at->key.ptr())) {
            all.append(py::make_tuple(at->key, at->value, absent));
        }
    }
    return all + bound;
}

py::list values_in(const std::vector<held>& content) {
    py::list values;
    for (const auto& entry : content) {
        values.append(entry.value);
    }
    return values;
}

class flag_guard {
public:
    explicit flag_guard(bool& flag) : m_flag(flag) { flag = true; }
    flag_guard(const flag_guard&) = delete;
    flag_guard& operator=(const flag_guard&) = delete;
    ~flag_guard() { m_flag = false; }

private:
    bool& m_flag;
};

} // namespace

state_tracker::state_tracker(py::object policy)
    : m_policy(std::move(policy)), m_absent(m_policy.attr("ABSENT")) {}

state_tracker::~state_tracker() {
    try {
        for (auto& [name, module] : m_modules) {
            forget(*module);
        }
    } catch (const std::exception&) { // NOLINT: a dict that stays watched does no harm.
    }
}

void state_tracker::ignore(const py::object& object) {
    if (m_nodes.try_emplace(object.ptr(), nullptr).second) {
        m_ignored.push_back(object);
    }
}

void state_tracker::start_watching(state_node& node) {
    PyObject* holder = node.holder.ptr();
    node.content = content_of(node.how, holder);
    m_nodes.try_emplace(node.object.ptr(), &node);
    m_nodes.try_emplace(holder, &node);
    if (is_dict(node)) {
        watch(holder, true);
        node.version = version_of(holder);
    }
    if (is_dict(node) ? !dicts_report : node.how != access::opaque && !PyTuple_Check(holder)) {
        node.place_in_group = node.group->size();
        node.group->push_back(&node);
    }
    m_unentered.push_back(&node);
}

state_node* state_tracker::add(state_node& parent, const held& entry, py::handle holder, access how,
                               bool is_late) {
    if (!holder || (!holder.is(entry.value) && m_nodes.contains(holder.ptr()))) {
        return nullptr;
    }
    auto& node = *parent.children.emplace_back(std::make_unique<state_node>());
    node.object = entry.value;
    node.holder = py::reinterpret_borrow<py::object>(holder);
    node.how = how;
    node.parent = &parent;
    node.key = entry.key;
    node.group = parent.group;
    node.depth = parent.depth + 1;
    node.is_local = parent.is_local;
    node.is_late = is_late || parent.is_late;
    start_watching(node);
    if (how == access::opaque && !node.is_late) {
        m_opaque.append(node.object);
    }
    return &node;
}

bool state_tracker::is_left_alone(PyObject* module_name) {
    if (module_name == nullptr || !PyUnicode_CheckExact(module_name)) {
        return false;
    }
    const py::handle name(module_name);
    if (!m_answers.contains(name)) {
        m_answers[name] = m_policy.attr("is_left_alone")(name);
    }
    return m_answers[name].cast<bool>();
}

state_tracker::treatment state_tracker::treat(PyTypeObject* type, bool is_local) {
    // By address: a metaclass may have its own idea of equality.
    const py::int_ key(reinterpret_cast<std::uintptr_t>(type) + (is_local ? 1 : 0));
    if (!m_answers.contains(key)) {
        m_answers[key] =
            m_policy.attr("treatment")(py::handle(reinterpret_cast<PyObject*>(type)), is_local);
    }
    return static_cast<treatment>(m_answers[key].cast<int>());
}

bool state_tracker::is_cache(const state_node& parent, const held& entry) {
    if (parent.is_local || parent.how == access::item || !PyUnicode_CheckExact(entry.key.ptr())) {
        return false;
    }
    if (!m_cache_names.contains(entry.key)) {
        m_cache_names[entry.key] = m_policy.attr("is_cache")(entry.key);
    }
    return m_cache_names[entry.key].cast<bool>();
}

void state_tracker::meet_function(state_node& parent, const held& entry, bool is_late) {
    auto* function = reinterpret_cast<PyFunctionObject*>(entry.value.ptr());
    const bool is_method = PyType_Check(parent.object.ptr()) && !parent.is_local;
    if (is_method || is_left_alone(function->func_module) ||
        (parent.depth > 0 && function->func_dict == nullptr && function->func_closure == nullptr)) {
        return;
    }
    auto* node = add(parent, entry, dict_of(entry.value.ptr()), access::attribute, is_late);
    if (node == nullptr || function->func_closure == nullptr) {
        return;
    }
    const held closure{py::str("__closure__"),
                       py::reinterpret_borrow<py::object>(function->func_closure)};
    // Most closures hold only the function that they wrap, and a decorator's arguments.
    const auto may_hold_state = [&](py::handle variable) {
        auto* content = PyCell_GET(variable.ptr());
        return content != nullptr && !PyFunction_Check(content) && !PyType_Check(content) &&
               (parent.is_local || function->func_dict == nullptr ||
                PyDict_GetItemString(function->func_dict, "__wrapped__") == nullptr);
    };
    const py::tuple variables(closure.value);
    if (std::any_of(variables.begin(), variables.end(), may_hold_state)) {
        add(*node, closure, closure.value, access::members, is_late);
    }
}

void state_tracker::meet_instance(state_node& parent, const held& entry, bool is_late) {
    PyObject* value = entry.value.ptr();
    auto how = treat(Py_TYPE(value), parent.is_local);
    if (how == treatment::skip || is_cache(parent, entry)) {
        return;
    }
    const bool has_members = PyList_Check(value) || PySet_Check(value) || is_deque(value);
    const std::size_t size = PyDict_Check(value)  ? PyDict_GET_SIZE(value)
                             : PySet_Check(value) ? PySet_GET_SIZE(value)
                             : has_members        ? Py_SIZE(value)
                                                  : 0;
    if (how == treatment::opaque || (parent.is_local && size > widest_local)) {
        add(parent, entry, value, access::opaque, is_late);
        return;
    }
    if (size > largest_copied ||
        (PyDict_Check(value) && PyDict_GetItemString(value, "__builtins__") != nullptr)) {
        return;
    }
    if (PyDict_Check(value) || has_members) {
        add(parent, entry, value, has_members ? access::members : access::item, is_late);
    }
    if (how == treatment::indirect) {
        const py::object inner = m_policy.attr("inner_dict")(entry.value);
        const bool is_proxy = Py_IS_TYPE(value, &PyDictProxy_Type);
        add(parent, entry, inner.is_none() ? py::handle() : py::handle(inner),
            is_proxy ? access::item : access::attribute, is_late);
    } else if (!PyDict_CheckExact(value) && !PyList_CheckExact(value) && !PySet_CheckExact(value)) {
        add(parent, entry, dict_of(value), access::attribute, is_late);
        if (!content_of(access::slot, value).empty()) {
            add(parent, entry, value, access::slot, is_late);
        }
    }
}

void state_tracker::meet(state_node& parent, const held& entry, bool is_late) {
    PyObject* value = entry.value.ptr();
    if (is_inert(value) || m_nodes.contains(value) ||
        (parent.how == access::attribute && is_special(entry.key.ptr()))) {
        return;
    }
    if (PyFunction_Check(value)) {
        meet_function(parent, entry, is_late);
    } else if (PyType_Check(value)) {
        auto* type = reinterpret_cast<PyTypeObject*>(value);
        if (PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) &&
            !PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) &&
            !is_left_alone(PyDict_GetItemString(type->tp_dict, "__module__"))) {
            add(parent, entry, type->tp_dict, access::attribute, is_late);
        }
    } else if (PyTuple_Check(value)) {
        const std::span items(PySequence_Fast_ITEMS(value), Py_SIZE(value));
        if (items.size() <= widest_installed && !std::ranges::all_of(items, is_inert)) {
            add(parent, entry, value, access::members, is_late);
        }
    } else if (PyCell_Check(value) || PyContextVar_CheckExact(value)) {
        add(parent, entry, value, PyCell_Check(value) ? access::variable : access::context,
            is_late);
    } else {
        meet_instance(parent, entry, is_late);
    }
}

// Breadth first, so that an object gets its shortest path.
void state_tracker::descend() {
    for (; !m_unentered.empty(); m_unentered.pop_front()) {
        auto& node = *m_unentered.front();
        const bool is_wide = node.how != access::attribute && !node.is_local &&
                             node.content.size() > widest_installed;
        if (is_wide || node.depth >= (node.is_local ? deepest_local : deepest_installed) ||
            PySet_Check(node.holder.ptr())) {
            continue;
        }
        for (std::size_t at = 0; at < node.content.size(); ++at) {
            const auto& entry = node.content[at];
            if (!is_inert(entry.value.ptr())) {
                meet(node, entry.key ? entry : held{py::int_(at), entry.value}, false);
            }
        }
    }
}

py::list state_tracker::add_modules(const py::list& modules) {
    if (m_is_busy) {
        return py::list();
    }
    const flag_guard busy(m_is_busy);
    for (const auto& each : modules) {
        const auto [name, module, is_local] = each.cast<std::tuple<py::str, py::object, bool>>();
        const auto text = to_bytes(name);
        auto& root = m_modules[text];
        if (root) {
            forget(*root);
            m_dropped.push_back(std::move(root));
        }
        root = std::make_unique<state_node>();
        root->object = module;
        root->holder = py::reinterpret_borrow<py::object>(PyModule_GetDict(module.ptr()));
        root->how = access::attribute;
        root->key = name;
        root->group = &m_groups[text.substr(0, text.find('.'))];
        root->is_local = is_local;
        start_watching(*root);
        descend();
    }
    auto opaque = m_opaque;
    end_walk();
    return opaque;
}

void state_tracker::end_walk() {
    m_answers.clear();
    m_cache_names.clear();
    m_opaque = py::list();
    m_dropped.clear();
}

void state_tracker::forget(state_node& node) {
    for (auto& child : node.children) {
        forget(*child);
    }
    for (PyObject* key : {node.object.ptr(), node.holder.ptr()}) {
        if (const auto found = m_nodes.find(key);
            found != m_nodes.end() && found->second == &node) {
            m_nodes.erase(found);
        }
    }
    if (is_dict(node)) {
        watch(node.holder.ptr(), false);
    }
    if (node.place_in_group != std::string::npos) {
        auto* last = (*node.group)[node.place_in_group] = node.group->back();
        last->place_in_group = node.place_in_group;
        node.group->pop_back();
    }
    node.group = nullptr;
    std::erase(m_unentered, &node);
}

void state_tracker::compare(state_node& node, bool is_import, py::list& changes) {
    const auto before = std::exchange(node.content, content_of(node.how, node.holder.ptr()));
    node.version = is_dict(node) ? version_of(node.holder.ptr()) : 0;
    const bool has_keys = node.how != access::members;
    py::list found;
    if (has_keys) {
        found = differences(before, node.content, m_absent, node.how == access::item);
    } else {
        found.append(py::make_tuple(py::none(), values_in(before), values_in(node.content)));
    }
    if (found.empty()) {
        return;
    }
    std::unordered_set<PyObject*> staying;
    for (const auto& entry : node.content) {
        staying.insert(has_keys ? nullptr : entry.value.ptr());
    }
    std::unordered_set<PyObject*> rebound;
    for (const auto& entry : found) {
        rebound.insert(PyTuple_GET_ITEM(entry.ptr(), 0));
    }
    for (auto& child : node.children) {
        if (has_keys ? rebound.contains(child->key.ptr())
                     : !staying.contains(child->object.ptr())) {
            forget(*child);
            m_dropped.push_back(std::move(child));
        }
    }
    std::erase(node.children, nullptr);
    if (has_keys && found.size() <= widest_installed) {
        for (const auto& entry : found) {
            const auto [key, old, now] =
                entry.cast<std::tuple<py::object, py::object, py::object>>();
            meet(node, {key, now}, !is_import);
        }
    }
    // A worker has only what the import made, so that is where a later object has to be put.
    const auto* top = &node;
    while (top->is_late && top->parent->is_late) {
        top = top->parent;
    }
    const py::object anchor =
        node.is_late ? py::object(py::make_tuple(top->parent->depth, top->parent->object,
                                                 top->parent->holder))
                     : py::none();
    const auto where = path(node);
    changes.append(py::make_tuple(where[0], where[1], access_names.at(static_cast<int>(node.how)),
                                  node.object, node.holder, found, anchor, node.is_local));
}

py::list state_tracker::look(const std::optional<std::vector<std::string>>& packages,
                             bool is_import, bool in_own_thread) {
    py::list changes;
    if (m_is_busy) {
        return changes;
    }
    const flag_guard busy(m_is_busy);
    std::vector<state_node*> changed;
    for (PyObject* dict : take_changed_dicts()) {
        if (const auto found = m_nodes.find(dict); found != m_nodes.end() && found->second) {
            changed.push_back(found->second);
        }
    }
    const auto compare_group = [&](const std::vector<state_node*>& group) {
        std::ranges::copy_if(group, std::back_inserter(changed), [&](const state_node* node) {
            return is_dict(*node)
                       ? node->version != version_of(node->holder.ptr())
                       : (in_own_thread || node->how != access::context) && !still_holds(*node);
        });
    };
    if (packages) {
        for (const auto& name : *packages) {
            compare_group(m_groups[name]);
        }
    } else {
        for (const auto& [name, group] : m_groups) {
            compare_group(group);
        }
    }
    // Parents first: their change may drop a child.
    std::ranges::stable_sort(changed, {}, &state_node::depth);
    for (auto* node : changed) {
        if (node->group != nullptr) {
            compare(*node, is_import, changes);
        }
    }
    descend();
    end_walk();
    return changes;
}

py::object state_tracker::path_of(py::handle object) const {
    const auto found = m_nodes.find(object.ptr());
    if (found == m_nodes.end() || found->second == nullptr) {
        return py::none();
    }
    const auto where = path(*found->second);
    return py::make_tuple(where[0], where[1], found->second->is_late);
}

} // namespace xspawn::python
