// A set iterates in the order of its table, which depends on all that was ever added to it. A
// pickle loses that, so the table's layout goes with it: the place and hash of each entry.

#include "python/bindings.hpp"

#include <algorithm>
#include <cstring>
#include <span>

namespace xspawn::python {
namespace {

struct place {
    std::int64_t index;
    std::int64_t hash; // -1 where an entry was removed, as in the table.
};

PySetObject* as_set(py::handle set) {
    if (!PyAnySet_Check(set.ptr())) {
        throw py::type_error("not a set");
    }
    return reinterpret_cast<PySetObject*>(set.ptr());
}

std::span<setentry> table_of(const PySetObject* set) {
    return {set->table, static_cast<std::size_t>(set->mask + 1)};
}

PyObject* mark_of_removed() {
    const py::set set;
    PySet_Add(set.ptr(), Py_None);
    PySet_Discard(set.ptr(), Py_None);
    return std::ranges::find(table_of(as_set(set)), -1, &setentry::hash)->key;
}

py::bytes layout_of(py::handle set) {
    const auto table = table_of(as_set(set));
    std::vector<place> places{{std::ssize(table), 0}};
    for (const auto& entry : table) {
        if (entry.key != nullptr) {
            places.push_back({&entry - table.data(), entry.hash});
        }
    }
    return {reinterpret_cast<const char*>(places.data()), places.size() * sizeof(place)};
}

// Does nothing if the members have other hashes here.
void lay_out(py::handle object, const py::bytes& layout) {
    static PyObject* const removed = mark_of_removed();
    auto* set = as_set(object);
    const std::string_view bytes = layout;
    std::vector<place> places(bytes.size() / sizeof(place));
    std::memcpy(places.data(), bytes.data(), places.size() * sizeof(place));
    std::vector<setentry> table(places.at(0).index);
    places.erase(places.begin());
    const auto fill = std::ssize(places);
    std::erase_if(places, [&](const place& each) {
        table.at(each.index) = {removed, -1};
        return each.hash == -1;
    });
    std::vector<setentry> members;
    std::ranges::copy_if(table_of(set), std::back_inserter(members),
                         [](const setentry& each) { return each.key && each.hash != -1; });
    std::ranges::sort(members, {}, &setentry::hash);
    std::ranges::sort(places, {}, &place::hash);
    if (!std::ranges::equal(members, places, {}, &setentry::hash, &place::hash)) {
        return;
    }
    for (std::size_t at = 0; at < members.size(); ++at) {
        table[places[at].index] = members[at];
    }
    auto* memory = table.size() == PySet_MINSIZE
                       ? static_cast<setentry*>(set->smalltable)
                       : static_cast<setentry*>(PyMem_Calloc(table.size(), sizeof(setentry)));
    if (memory == nullptr) {
        throw std::bad_alloc();
    }
    if (set->table != static_cast<setentry*>(set->smalltable)) {
        PyMem_Free(set->table);
    }
    std::ranges::copy(table, memory);
    set->table = memory;
    set->mask = std::ssize(table) - 1;
    set->fill = fill;
}

} // namespace

void bind_set_layout(py::module_& module) {
    module.def("set_layout", layout_of);
    module.def("lay_out_set", lay_out);
}

} // namespace xspawn::python
