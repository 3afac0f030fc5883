#include "python/type_changes.hpp"

namespace xspawn::python {
namespace {

type_listener* current = nullptr;

// A copy of an attribute's definition, whose closure is the original definition.
struct reporting_attribute {
    PyGetSetDef definition;

    reporting_attribute(PyTypeObject& owner, const char* name) {
        const py::object attributes =
            py::handle(reinterpret_cast<PyObject*>(&owner)).attr("__dict__");
        const py::object found = attributes[name];
        // A descriptor only points to its definition, so it stays the same object.
        auto* descriptor = reinterpret_cast<PyGetSetDescrObject*>(found.ptr());
        definition = *descriptor->d_getset;
        definition.get = get;
        definition.set = set;
        definition.closure = std::exchange(descriptor->d_getset, &definition);
    }

    static PyObject* get(PyObject* object, void* closure) {
        const auto* original = static_cast<const PyGetSetDef*>(closure);
        return original->get(object, original->closure);
    }

    static int set(PyObject* object, PyObject* value, void* closure) {
        const auto* original = static_cast<const PyGetSetDef*>(closure);
        const auto assign = [&] { return original->set(object, value, original->closure); };
        return current != nullptr ? current->on_type_change(object, assign) : assign();
    }
};

} // namespace

void listen_to_types(type_listener* listener) {
    static reporting_attribute own_class(PyBaseObject_Type, "__class__");
    static reporting_attribute bases(PyType_Type, "__bases__");
    static reporting_attribute name(PyType_Type, "__name__");
    static reporting_attribute qualified_name(PyType_Type, "__qualname__");
    current = listener;
}

} // namespace xspawn::python
