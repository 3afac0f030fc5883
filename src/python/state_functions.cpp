// The state tracker's summaries of functions, whose fields it has not entered.
//
// A large package has tens of thousands of functions, and almost none of them ever changes. To
// enter each would take tens of megabytes. A function that leads to nothing mutable therefore only
// gets a summary of each of its parts, and is entered once one of those differs.

#include "python/prefetch.hpp"
#include "python/state_digest.hpp"
#include "python/state_tracker.hpp"

#include <algorithm>
#include <set>
#include <span>

namespace xspawn::python {
namespace {

// Returns the function itself or one of its cells.
PyObject* object_of(const function_part& part) {
    if (part.cell == function_part::own) {
        return part.function;
    }
    // Another function may have got the address of the one that was summarised.
    PyObject* closure = PyFunction_GET_CLOSURE(part.function);
    const bool has_cell = closure != nullptr && std::cmp_less(part.cell, Py_SIZE(closure));
    return has_cell ? PyTuple_GET_ITEM(closure, part.cell) : part.function;
}

// Returns the function that a value is or that a class or static method wraps, or else null.
PyObject* function_behind(PyObject* value) {
    if (Py_IS_TYPE(value, &PyClassMethod_Type) || Py_IS_TYPE(value, &PyStaticMethod_Type)) {
        value = first_referent(value);
    }
    return PyFunction_Check(value) ? value : nullptr;
}

// A function is fetched first, and a little later what it points to.
void prefetch_after(const std::vector<function_part>& parts, std::size_t at) {
    constexpr std::size_t stage = 12;
    if (at + (2 * stage) >= parts.size()) {
        return;
    }
    const auto* further = reinterpret_cast<PyFunctionObject*>(parts[at + (2 * stage)].function);
    prefetch(static_cast<const void*>(&further->func_name));
    prefetch(static_cast<const void*>(&further->func_closure));
    prefetch(static_cast<const void*>(&further->func_module));
    if (const function_part& part = parts[at + stage]; part.is_present) {
        const auto* nearer = reinterpret_cast<PyFunctionObject*>(part.function);
        prefetch(nearer->func_closure);
        prefetch(nearer->func_defaults);
        prefetch(nearer->func_dict);
        prefetch(nearer->func_kwdefaults);
    }
}

} // namespace

void state_tracker::summarise(state_holder& holder, PyObject* value) {
    PyObject* function = function_behind(value);
    if (function == nullptr || holder.owner->module->is_machinery ||
        belongs_elsewhere(PyFunction_GET_MODULE(function))) {
        return;
    }
    // A function that has only been imported from another module has its summary there.
    const state_module* home = home_of(function);
    if (home != nullptr && home != holder.owner->module && !may_know(function)) {
        return;
    }
    state_package& package = *holder.owner->module->package;
    if (!std::exchange(holder.has_summaries, true)) {
        package.summarised.push_back(&holder);
    }
    package.summaries.push_back({.holder = &holder,
                                 .function = function,
                                 .value = identity::of_value(PyFunction_GET_DEFAULTS(function)),
                                 .code = identity::of_plain_key(PyFunction_GET_CODE(function)),
                                 .digest_of_dicts = digest_of_dicts(function),
                                 .digest_of_names = digest_of_names(function)});
    std::uint32_t number = 0;
    for (PyObject* cell : cells_of(function)) {
        package.summaries.push_back({.holder = &holder,
                                     .function = function,
                                     .value = identity::of_value(PyCell_GET(cell)),
                                     .code = {},
                                     .cell = number++});
    }
}

// A function that its holder has lost keeps its summary, since a patch may be undone.
void state_tracker::note_present_functions(state_package& package) {
    std::unordered_map<const state_holder*, std::set<PyObject*>> present;
    std::vector<held> live;
    // An import's changes may add holders to the list, so this goes by index.
    for (std::size_t at = 0; at < package.summarised.size(); ++at) {
        constexpr std::size_t ahead = 8;
        if (at + ahead < package.summarised.size()) {
            prefetch(&package.summarised[at + ahead]->is_dirty);
        }
        state_holder& holder = *package.summarised[at];
        const bool is_reporting = holder.dict != nullptr && !holder.is_dirty && !holder.is_muted;
        const bool is_alive = is_reporting || refresh(holder);
        if (is_alive == holder.had_container && !holder.has_stale_summaries) {
            continue;
        }
        holder.had_container = is_alive;
        holder.has_stale_summaries = false;
        std::set<PyObject*>& functions = present[&holder];
        if (is_alive) {
            holder.read(container_of(holder), live);
            for (const held& entry : live) {
                functions.insert(function_behind(entry.value));
            }
        }
    }
    if (present.empty()) {
        return;
    }
    for (function_part& part : package.summaries) {
        if (const auto found = present.find(part.holder); found != present.end()) {
            part.is_present = found->second.contains(part.function);
        }
    }
}

// Enters the functions in `m_late` that a holder has. What has changed in them is left out of
// their baseline, and is therefore found when they are compared.
void state_tracker::enter_late(state_holder& holder) {
    if (!refresh(holder)) {
        return;
    }
    std::vector<held> live;
    holder.read(container_of(holder), live);
    const std::size_t first_new = m_holders.size();
    entry_index in_baseline(holder.baseline, holder.has_keys());
    for (const held& now : live) {
        if (!m_late.contains(function_behind(now.value))) {
            continue;
        }
        const auto at = in_baseline.find(now, 0);
        if (at && holder.baseline[*at].value.matches(now.value)) {
            holder.baseline[*at] = record(holder, now);
            // Of a function that was entered before, only the attributes may have been recorded.
            state_node* node = living_node(function_behind(now.value));
            if (node != nullptr && node->module != nullptr && !node->has_fields) {
                enter_fields(*node);
            }
        }
    }
    descend();
    // While the new holders are compared, an import's changes to them must be recorded as usual.
    auto late = std::exchange(m_late, {});
    for (std::size_t at = first_new, end = m_holders.size(); at < end; ++at) {
        state_holder& added = m_holders[at];
        if (late.contains(added.owner->address) && !added.is_muted) {
            compare(added, container_of(added));
        }
    }
    descend();
    m_late = std::move(late);
}

// Prepares the baseline of a holder that is entered late. The former value of a changed field is
// not known, so it gets one that nothing equals. All attributes but `__wrapped__` count as new.
void state_tracker::blank_out_changes(const state_holder& holder, std::vector<held>& live) const {
    static PyObject* const unknown =
        PyUnicode_InternFromString("<a value that xspawn has not seen>");
    static PyObject* const defaults = PyUnicode_InternFromString("__defaults__");
    const auto found = m_late.find(holder.owner->address);
    if (found == m_late.end()) {
        return;
    }
    const auto is_named = [](const held& entry, const char* name) {
        return PyUnicode_CheckExact(entry.key) &&
               PyUnicode_CompareWithASCIIString(entry.key, name) == 0;
    };
    const late_change change = found->second;
    if (holder.how == access::variable) {
        live = {{nullptr, unknown}};
    } else if (holder.how == access::attribute && change.in_dicts) {
        std::erase_if(live, [&](const held& entry) { return !is_named(entry, "__wrapped__"); });
    } else if (holder.how == access::slot) {
        std::erase_if(live, [&](const held& entry) {
            return (change.in_value && is_named(entry, "__defaults__")) ||
                   (change.in_dicts && is_named(entry, "__kwdefaults__"));
        });
        for (held& entry : live) {
            const bool is_a_name = is_named(entry, "__name__") || is_named(entry, "__qualname__") ||
                                   is_named(entry, "__module__");
            if (is_a_name ? change.in_names : change.in_code && is_named(entry, "__code__")) {
                entry.value = unknown;
            }
        }
        if (change.in_value) {
            live.push_back({defaults, unknown});
        }
    }
}

void state_tracker::poll_summaries(state_package& package) {
    note_present_functions(package);
    std::vector<state_holder*> holders;
    for (std::size_t at = 0; at < package.summaries.size(); ++at) {
        prefetch_after(package.summaries, at);
        const function_part& part = package.summaries[at];
        if (!part.is_present) {
            continue;
        }
        PyObject* object = object_of(part);
        late_change change;
        if (object != part.function) {
            change.in_value = !part.value.matches(PyCell_GET(object));
        } else {
            change.in_value = !part.value.matches(PyFunction_GET_DEFAULTS(object));
            change.in_dicts = part.digest_of_dicts != digest_of_dicts(object);
            change.in_code = !part.code.matches(PyFunction_GET_CODE(object));
            change.in_names = part.digest_of_names != digest_of_names(object);
        }
        if (change.is_any()) {
            m_late.try_emplace(part.function);
            m_late[object] = change;
            if (holders.empty() || holders.back() != part.holder) {
                holders.push_back(part.holder);
            }
        }
    }
    if (holders.empty()) {
        return;
    }
    std::erase_if(package.summaries,
                  [&](const function_part& part) { return m_late.contains(part.function); });
    for (state_holder* holder : holders) {
        enter_late(*holder);
    }
    m_late.clear();
}

} // namespace xspawn::python
