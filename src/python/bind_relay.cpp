// The hub, a process's outlet, and reports, for Python.

#include "diagnose/advice.hpp"
#include "diagnose/style.hpp"
#include "diagnose/table.hpp"
#include "python/bindings.hpp"
#include "relay/hub.hpp"
#include "relay/outlet.hpp"

namespace xspawn::python {
namespace {

using relay::hub;
using relay::outlet;

// When the last few exceptions were first raised. Only addresses are kept, not the exceptions.
struct {
    std::array<std::pair<PyObject*, std::int64_t>, 64> entries{};
    std::size_t count = 0;
} raises; // NOLINT

// A sys.monitoring callback for RAISE: (code, offset, exception). It fires in every frame that the
// exception passes; only in the first is the traceback one entry long.
PyObject* note_raise(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
    if (count == 3 && PyExceptionInstance_Check(arguments[2])) {
        const auto* traceback = reinterpret_cast<PyBaseExceptionObject*>(arguments[2])->traceback;
        if (traceback == nullptr || traceback == Py_None ||
            reinterpret_cast<const PyTracebackObject*>(traceback)->tb_next == nullptr) {
            const std::chrono::nanoseconds now = relay::clock::now().time_since_epoch();
            raises.entries.at(raises.count++ % raises.entries.size()) = {arguments[2], now.count()};
        }
    }
    Py_RETURN_NONE;
}

std::int64_t raise_time(const py::object& exception) {
    std::int64_t latest = 0;
    for (const auto& [address, time] : raises.entries) {
        latest = address == exception.ptr() ? std::max(latest, time) : latest;
    }
    return latest;
}

void bind_reports(py::module_& module) {
    static PyMethodDef definition{"note_raise", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(note_raise)),
                                  METH_FASTCALL, nullptr};
    module.attr("note_raise") = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
    module.def("raise_time", raise_time);
    module.def("render_trace", [](const py::dict& trace) {
        return to_text(diagnose::render(to_json(trace).get<diagnose::trace>()));
    });
    module.def("without_colour", [](const py::str& text) { return to_text(diagnose::without_colour(to_bytes(text))); });
    module.def("advice_for", [](const py::str& text) { return diagnose::advice_for(to_bytes(text)); });
    module.def("byte_size", diagnose::byte_size);
    module.def("text_table", [](const py::list& rows) { return to_text(diagnose::as_text(to_json(rows))); });
    module.def("html_table", [](const py::list& rows) { return to_text(diagnose::as_html(to_json(rows))); });
}

} // namespace

void bind_relay(py::module_& module) {
    // The front end owns the hub, and hands it over in a capsule.
    py::class_<hub, std::unique_ptr<hub, py::nodelete>>(module, "Hub")
        .def(py::init([](const py::capsule& capsule) { return capsule.get_pointer<hub>(); }))
        .def_property_readonly("token", &hub::token)
        .def_property_readonly("link", &hub::link)
        .def_property_readonly("cell", &hub::cell)
        .def("drain", &hub::drain, unlocked());
    py::class_<outlet>(module, "Outlet")
        .def(py::init<std::string>())
        .def("send_event", [](const outlet& self, const py::dict& event) {
            const auto text = to_json(event).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
            self.send_event(text);
        })
        .def("switch_cell", &outlet::switch_cell)
        .def("write_error", [](const outlet& self, const py::object& data) {
            const buffer_view view(data);
            self.write_error(view.bytes());
            return view.bytes().size();
        });
    bind_reports(module);
}

} // namespace xspawn::python
