// Learning that an object is given another `__class__`, or a class other `__bases__` or names.
//
// No dict reports such an assignment, and the objects are too many to poll. Every call needs the
// GIL.
#pragma once

#include "python/bindings.hpp"

#include <functional>

namespace xspawn::python {

class type_listener {
public:
    // This must call `assign` once and return its result. It must not call other Python code.
    virtual int on_type_change(PyObject* object, const std::function<int()>& assign) noexcept = 0;

protected:
    ~type_listener() = default;
};

// A process has one listener, which may be null.
void listen_to_types(type_listener* listener);

} // namespace xspawn::python
