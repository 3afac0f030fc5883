// Counting how often each functools.lru_cache has been cleared.
//
// A notebook calls `cache_clear` to be rid of stale results, and its live workers must drop theirs
// too. If only the workers have called the function, that call changes nothing in the notebook's
// own cache, so no comparison could find it. Every call needs the GIL.
#pragma once

#include "python/bindings.hpp"

namespace xspawn::python {

// Gives the class a `cache_clear` that also counts, and that runs no Python code for it. To call
// this again does nothing.
void count_cache_clearings();
std::uint64_t clearings_of(PyObject* cache);

} // namespace xspawn::python
