// The relay, the messages to it, a process's pipe writer, and reports, for Python.

#include "base/style.hpp"
#include "base/table.hpp"
#include "diagnose/advice.hpp"
#include "python/bindings.hpp"
#include "relay/console.hpp"
#include "relay/event_loop.hpp"
#include "relay/pipe_writer.hpp"
#include "relay/queue_sink.hpp"
#include "relay/worker_channels.hpp"

namespace xspawn::python {
namespace {

using relay::client;
using relay::event_loop;
using relay::pipe_writer;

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
        auto* to = static_cast<pipe_writer*>(PyCapsule_GetPointer(capsule, nullptr));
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
    const py::capsule pointer(self.cast<pipe_writer*>());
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
    module.def("is_knock_on", [](std::string_view text) { return diagnose::is_knock_on(text); });
    module.def("render_post_mortem", [](const std::string& worker, const py::dict& trace) {
        return to_text(diagnose::post_mortem(worker, to_json(trace)));
    });
    module.def("render_trace", [](const py::dict& trace) {
        return to_text(diagnose::render(to_json(trace).get<diagnose::trace>()));
    });
    module.def("without_colour",
               [](const py::str& text) { return to_text(without_colour(to_bytes(text))); });
    module.def("bold", [](const py::str& text) { return to_text(bold(to_bytes(text))); });
    module.def("alarm", [](const py::str& text) { return to_text(xspawn::alarm(to_bytes(text))); });
    module.def("advice_for",
               [](const py::str& text) { return diagnose::advice_for(to_bytes(text)); });
    module.def("byte_size", byte_size);
    module.def("text_table", [](const py::list& rows) { return to_text(as_text(to_json(rows))); });
    module.def("html_table", [](const py::list& rows) { return to_text(as_html(to_json(rows))); });
}

std::string json_text(const json& fields) {
    return fields.dump(-1, ' ', false, json::error_handler_t::replace);
}

struct event {
    json fields;
};

template <class Reply, class... Arguments>
json compose(message<Reply(Arguments...)> kind, const py::args& arguments) {
    return std::apply(kind, to_json(arguments).get<std::tuple<Arguments...>>());
}

// Each message of relay/messages.hpp is a method of its name.
void bind_messages(py::module_& module) {
    py::class_<event> events(module, "Event");
    const auto add_events = [&](auto... kinds) {
        (events.def_static(kinds.op,
                           [=](const py::args& all) { return event{compose(kinds, all)}; }),
         ...);
    };
    using namespace relay::event;
    add_events(show, say, notice, bar, progress, metrics, gpu_memory, error, exiting, crowd,
               position);

    py::class_<client> requests(module, "RelayClient");
    const auto add = [&]<class Message>(Message kind) {
        requests.def(kind.op, [kind](client self, const py::args& all) {
            auto fields = compose(kind, all);
            constexpr bool has_reply = !std::is_void_v<typename Message::reply>;
            json reply;
            without_lock([&] {
                has_reply ? void(reply = self.call(fields)) : void(tell(self.socket, fields));
            });
            return from_json(reply);
        });
    };
    using namespace relay::request;
    const auto add_requests = [&](auto... kinds) { (add(kinds), ...); };
    add_requests(relay::request::open, configure, interrupt, is_ending, shut_down, add_cell, learn,
                 learned, set_awaited, reaped, forget, expect_end, stop, wind_down, report, list,
                 probe, answered, mark_changed, was_changed, stacks, gpu_holders, timeline, attend,
                 prompt, waiting_prompt, answer_prompt);
    requests.def(py::init<int>())
        .def_readonly("socket", &client::socket)
        .def("offer_debugging",
             [](client self, int socket) {
                 without_lock([&] { self.call(offer_debugging(), {socket}); });
             })
        .def("post", [](client self, relay::cell_id cell, const event& what) {
            without_lock([&] { self(post, cell, what.fields); });
        });
}

void bind_channels(py::module_& module) {
    using channels = std::optional<relay::worker_channels>;
    struct closable {
        channels open;
    };
    py::register_local_exception<relay::worker_limit>(module, "WorkerLimit", PyExc_RuntimeError);
    py::class_<closable>(module, "WorkerChannels")
        .def(py::init([](relay::cell_id cell) { return closable{channels(cell)}; }))
        .def("far_ends",
             [](const closable& self) {
                 const auto& open = self.open.value();
                 auto fds = open.far_ends();
                 fds.insert(fds.begin(), {open.out.write.get(), open.err.write.get()});
                 return fds;
             })
        .def("enrol",
             [](const closable& self, client relay, const py::dict& identity, bool is_awaited) {
                 const auto who = to_json(identity).get<workers::worker_identity>();
                 int id = 0;
                 without_lock([&] { id = self.open.value().enrol(relay, who, is_awaited); });
                 return id;
             })
        .def("close", [](closable& self) { self.open.reset(); });
}

} // namespace

void bind_relay(py::module_& module) {
    // These last as long as the process: a fork of it could not stop the relay's thread.
    using relay::queue_sink;
    bind_messages(module);
    bind_channels(module);
    py::class_<queue_sink, std::unique_ptr<queue_sink, py::nodelete>>(module, "QueueSink")
        .def(py::init<>())
        .def_property_readonly("bell", &queue_sink::bell)
        .def("take", [](queue_sink& self) {
            py::list messages;
            for (const auto& [cell, type, content] : self.take()) {
                messages.append(py::make_tuple(cell, type, json_text(content)));
            }
            return messages;
        });
    // The kernel has its own relay, and hands it over in a capsule. With nothing, it is a
    // console's.
    py::class_<event_loop, std::unique_ptr<event_loop, py::nodelete>>(module, "Relay")
        .def(py::init([](const py::capsule& capsule) { return capsule.get_pointer<event_loop>(); }))
        .def(py::init([](queue_sink& to) { return new event_loop(to); }))
        .def(py::init([] { return new event_loop(*new relay::console()); }))
        .def("begin_cell", &event_loop::begin_cell, unlocked())
        .def("branch", &event_loop::branch, unlocked())
        .def("end_cell", &event_loop::end_cell, unlocked())
        .def_property_readonly("marker", &event_loop::marker)
        .def("connect", &event_loop::connect)
        .def_property_readonly("cell", &event_loop::cell)
        .def("read_workers", &event_loop::read_workers, unlocked())
        .def("drain", &event_loop::drain, unlocked());
    py::class_<pipe_writer>(module, "PipeWriter")
        .def(py::init<std::string, int>())
        .def("send_event",
             [](pipe_writer& self, const event& what) { self.send_event(json_text(what.fields)); })
        .def("switch_cell", &pipe_writer::switch_cell)
        .def("drop_ring", &pipe_writer::drop_ring)
        .def("text_writer", make_text_writer)
        .def("write", [](pipe_writer& self, int fd, const py::object& data) {
            const buffer_view view(data);
            fd == 1 ? self.write_output(view.bytes()) : self.write_error(view.bytes());
            return view.bytes().size();
        });
    bind_reports(module);
}

} // namespace xspawn::python
