// Reading what Python's own containers hold, without running any Python code.
//
// Nothing here calls a method of the container, so a subclass's __iter__ or __getattribute__ never
// runs. Every call needs the GIL.
#pragma once

#include "python/bindings.hpp"

#include <span>

namespace xspawn::python {

// How a container gives access to what it holds. The names are those of _transfer/model/paths.py.
enum class access : std::uint8_t {
    attribute, // The dict of a module, class, function or instance.
    item,      // Any other dict.
    members,   // A list, tuple, deque or set.
    slot,      // __slots__, and the fields of a function, a method or a partial.
    variable,  // A closure's cell.
    context,   // A context variable.
    cached,    // The entries of a functools.lru_cache.
};

// Both pointers are borrowed from the container. Members, variables and context variables have no
// key. An empty slot or variable has no entry.
struct held {
    PyObject* key;
    PyObject* value;
};

// While the collector is off, no Python code runs, and so a walk can borrow what it meets.
class collector_pause {
public:
    collector_pause() : m_was_collecting(PyGC_Disable() != 0) {}
    collector_pause(const collector_pause&) = delete;
    collector_pause& operator=(const collector_pause&) = delete;
    ~collector_pause() {
        if (m_was_collecting) {
            PyGC_Enable();
        }
    }

private:
    bool m_was_collecting;
};

// Replaces `content` with the container's entries. For attributes and items it must be a dict.
void read_content(access how, PyObject* container, std::vector<held>& content);
// Adds to `content` what an object is, as opposed to what it holds: its `__class__`, and for a
// class also its bases and names, and for a function its code and names.
void add_nature(PyObject* object, std::vector<held>& content);
// The number of items of a dict, list, tuple, deque or set, and zero for anything else.
std::size_t size_of(PyObject* container);

// The dict of an object's own attributes, borrowed from it, or null if it has none.
PyObject* attributes_of(PyObject* object);
// The dict that an instance has now, or null. Unlike `attributes_of`, this writes to no memory.
PyObject* present_dict_of(PyObject* instance);
// The `__wrapped__` of a decorator's result, borrowed from it, or null if it has none.
PyObject* wrapped_by(PyObject* wrapper);

// The cells of a function's closure. There are none if its only cell is the one for `super()`,
// which Python sets once.
std::span<PyObject*> cells_of(PyObject* function);

// Whether it is a module's globals, or a dict that exec has used as such.
bool is_namespace(PyObject* value);
bool is_deque(PyObject* object);
// Whether it is a generator, or one of the iterators in `builtins` or `itertools`.
bool is_native_iterator(PyTypeObject* type);
bool is_lru_cache(PyObject* object);
// The class, or that one of its bases, which has this tp_name. It is null if none has.
PyTypeObject* base_named(PyTypeObject* type, const char* name);
bool derives_from(PyTypeObject* type, const char* name);
// What the garbage collector would visit, by the rules of `type`.
std::vector<PyObject*> referents_of(PyObject* object, const PyTypeObject* type);
// The object that a native wrapper refers to first, such as a mappingproxy's mapping. It is None if
// there is none.
PyObject* first_referent(PyObject* object);
// The dict or set in which a weak container keeps its weak references, borrowed from it, or null.
PyObject* references_in(PyObject* weak_container);
// Makes the cache call `function` on a miss, and returns the one that it called until now.
py::object swap_cached_function(py::handle cache, py::handle current, py::handle function);

} // namespace xspawn::python
