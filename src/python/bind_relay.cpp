// The hub, a process's outlet, and reports, for Python.

#include "diagnose/advice.hpp"
#include "diagnose/style.hpp"
#include "diagnose/table.hpp"
#include "python/bindings.hpp"
#include "relay/console.hpp"
#include "relay/hub.hpp"
#include "relay/outlet.hpp"
#include "relay/queue_sink.hpp"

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

// Whether the main thread has run any Python since the last call, which is from another thread.
bool main_thread_has_run() {
    static std::atomic<bool> is_pending = false;
    if (is_pending.exchange(true)) {
        return false;
    }
    const auto clear = [](void* /*nothing*/) {
        is_pending = false;
        return 0;
    };
    is_pending = Py_AddPendingCall(clear, nullptr) == 0;
    return true;
}

// sys.stdout.write, as a plain C function: print calls it for every word.
PyObject* write_text(PyObject* capsule, PyObject* text) {
    if (!PyUnicode_Check(text)) {
        return PyErr_Format(PyExc_TypeError, "write() argument must be str, not %s",
                            Py_TYPE(text)->tp_name);
    }
    try {
        auto* to = static_cast<outlet*>(PyCapsule_GetPointer(capsule, nullptr));
        const auto length = PyUnicode_GET_LENGTH(text);
        if (PyUnicode_IS_ASCII(text)) {
            to->write_output(
                {static_cast<const char*>(PyUnicode_DATA(text)), static_cast<std::size_t>(length)});
        } else {
            to->write_output(
                py::handle(text).attr("encode")("utf-8", "backslashreplace").cast<std::string>());
        }
        return PyLong_FromSsize_t(length);
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_OSError, error.what());
        return nullptr;
    }
}

py::object make_text_writer(const py::object& self) {
    static PyMethodDef definition{"write", write_text, METH_O, nullptr};
    self.inc_ref(); // There is one in a process, and libraries keep the function for good.
    const py::capsule pointer(self.cast<outlet*>());
    return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, pointer.ptr()));
}

void bind_reports(py::module_& module) {
    static PyMethodDef definition{
        "note_raise", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(note_raise)),
        METH_FASTCALL, nullptr};
    module.attr("note_raise") =
        py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
    module.def("raise_time", raise_time);
    module.def("main_thread_has_run", main_thread_has_run);
    module.def("render_trace", [](const py::dict& trace) {
        return to_text(diagnose::render(to_json(trace).get<diagnose::trace>()));
    });
    module.def("without_colour", [](const py::str& text) {
        return to_text(diagnose::without_colour(to_bytes(text)));
    });
    module.def("advice_for",
               [](const py::str& text) { return diagnose::advice_for(to_bytes(text)); });
    module.def("byte_size", diagnose::byte_size);
    module.def("text_table",
               [](const py::list& rows) { return to_text(diagnose::as_text(to_json(rows))); });
    module.def("html_table",
               [](const py::list& rows) { return to_text(diagnose::as_html(to_json(rows))); });
}

} // namespace

void bind_relay(py::module_& module) {
    // These last as long as the process: a fork of it could not stop the hub's thread.
    using relay::queue_sink;
    py::class_<queue_sink, std::unique_ptr<queue_sink, py::nodelete>>(module, "QueueSink")
        .def(py::init<>())
        .def_property_readonly("bell", &queue_sink::bell)
        .def("take", [](queue_sink& self) {
            py::list messages;
            for (const auto& [cell, type, content] : self.take()) {
                const auto text =
                    content.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
                messages.append(py::make_tuple(cell, type, text));
            }
            return messages;
        });
    // The kernel has its own hub, and hands it over in a capsule. With nothing, it is a console's.
    py::class_<hub, std::unique_ptr<hub, py::nodelete>>(module, "Hub")
        .def(py::init([](const py::capsule& capsule) { return capsule.get_pointer<hub>(); }))
        .def(py::init([](queue_sink& to) { return new hub(to); }))
        .def(py::init([] { return new hub(*new relay::console()); }))
        .def("begin_cell", &hub::begin_cell, unlocked())
        .def("end_cell", &hub::end_cell, unlocked())
        .def_property_readonly("token", &hub::token)
        .def_property_readonly("link", &hub::link)
        .def_property_readonly("cell", &hub::cell)
        .def("drain", &hub::drain, unlocked());
    py::class_<outlet>(module, "Outlet")
        .def(py::init<std::string, int>())
        .def_static("make_shortcut_file",
                    [] { return os::make_memory_file(sizeof(relay::shortcut)).release(); })
        .def("send_event",
             [](outlet& self, const py::dict& event) {
                 self.send_event(
                     to_json(event).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
             })
        .def("switch_cell", &outlet::switch_cell)
        .def("drop_shortcut", &outlet::drop_shortcut)
        .def("text_writer", make_text_writer)
        .def("write", [](outlet& self, int fd, const py::object& data) {
            const buffer_view view(data);
            fd == 1 ? self.write_output(view.bytes()) : self.write_error(view.bytes());
            return view.bytes().size();
        });
    bind_reports(module);
}

} // namespace xspawn::python
