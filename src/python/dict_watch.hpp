// Which dicts have changed. From Python 3.12 on they report it; before, they count their versions.
#pragma once

#include "python/bindings.hpp"

namespace xspawn::python {

constexpr bool dicts_report = PY_VERSION_HEX >= 0x030C0000;

void watch(PyObject* dict, bool begins);
std::vector<PyObject*> take_changed_dicts();
std::uint64_t version_of(PyObject* dict);

} // namespace xspawn::python
