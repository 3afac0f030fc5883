// A number by which the state tracker recognises a value that it does not hold.
//
// An address alone would not do: Python often gives a freed object's address to the next object of
// that size. So an immutable value is known by its content, and a function by its scope too. A
// mutable container is known by its address, which is enough, as its content is compared anyway.
// Nothing here runs Python code. Every call needs the GIL.
#pragma once

#include "python/bindings.hpp"

namespace xspawn::python {

std::uint64_t digest_of(PyObject* value);
// The digest of a function's keyword defaults and attributes.
std::uint64_t digest_of_dicts(PyObject* function);
// The digest of the addresses of a function's name, qualified name and module's name. Its code and
// its globals keep the first ones alive, so another name has another address.
std::uint64_t digest_of_names(PyObject* function);

// Whether it is None, a number, a string, or an immutable native value such as a date. It has no
// state of its own, and leads to none.
bool is_atom(PyObject* value);
// Whether it is small, and made only of None, numbers, strings and tuples. Nobody can tell that
// such a key is being kept: it has no weak references, no finalizer and no memory to speak of.
bool is_plain_key(PyObject* key);

// The digest of native memory that an object changes in place: that of an iterator, an empty
// SimpleQueue, or a small array that owns its data. There is none for any other object.
std::optional<std::uint64_t> digest_of_memory(PyObject* object);

} // namespace xspawn::python
