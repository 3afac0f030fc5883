#include "interpreter.hpp"

#include "debugger.hpp"
#include "lifetime.hpp"
#include "os/process.hpp"
#include "os/signal_filter.hpp"

#include <fmt/format.h>
#include <pybind11/stl.h>
#include <xeus/xhelper.hpp>
#include <xeus/xsystem.hpp>

#include <cstdio>

namespace xspawn::kernel {
namespace {

using namespace pybind11::literals;

// Runs Python's handlers for the signals that have come, with no cell to raise their errors in.
void handle_signals() {
    if (PyErr_CheckSignals() != 0) {
        PyErr_Clear();
    }
}

json error_reply(const py::error_already_set& error) {
    return xeus::create_error_reply(PyExceptionClass_Name(error.type().ptr()), "", {error.what()});
}

// The arguments with which the Python side takes a message: its JSON text, and its buffers.
py::tuple arguments_for(const request& incoming) {
    const auto& message = incoming.message;
    const auto metadata = message.metadata().is_object() ? message.metadata() : json::object();
    const auto text = fmt::format(
        R"({{"header":{},"parent_header":{},"metadata":{},"content":{}}})", message.header().dump(),
        message.parent_header().dump(), metadata.dump(), incoming.exact_content);
    py::list buffers;
    for (const auto& buffer : message.buffers()) {
        buffers.append(py::bytes(buffer.data(), buffer.size()));
    }
    return py::make_tuple(text, buffers);
}

// While one exists, no debugger or profiler sees this thread, which must hold the GIL. At a
// breakpoint debugpy stops every thread that it sees, and a stopped control thread could never pass
// on the request to continue.
class untraced {
public:
    untraced() { PyThreadState_EnterTracing(m_thread); }
    untraced(const untraced&) = delete;
    untraced& operator=(const untraced&) = delete;
    ~untraced() { PyThreadState_LeaveTracing(m_thread); }

private:
    PyThreadState* m_thread = PyThreadState_Get();
};

} // namespace

interpreter::interpreter(relay::event_loop& loop, publisher& out, prompter& prompts, int log)
    : xpyt::interpreter(false, false), m_relay(loop), m_out(out), m_prompts(prompts),
      m_side_output(out), m_log(log) {}

// xeus-python's own would replace the comm package, and run startup files before xspawn is there.
void interpreter::configure_impl() {
    m_kernel = py::module_::import("xspawn._kernel.app").attr("start")(make_host());
    m_ipython_shell = m_kernel.attr("shell");
    note_state();
    // xeus-python's copy of pybind11 keeps the state of the first thread that uses it.
    is_complete_request_impl("");
    PyEval_SaveThread();
}

// xspawn/_kernel/host.py describes the host. Its functions keep the GIL, since a daemon thread that
// takes the GIL back while Python ends is torn down through these frames.
py::object interpreter::make_host() {
    const auto route = [this](const std::string& parent, bool is_batch) {
        m_side_output.flush();
        m_out.set_parent(m_relay.begin_cell(), parent, is_batch);
    };
    const auto write = [this](const std::string& parent, const std::string& stream,
                              const std::string& text) {
        m_side_output.write(parent, stream, text);
    };
    return py::module_::import("types").attr("SimpleNamespace")(
        "relay"_a = py::capsule(&m_relay, "xspawn.relay"), "log"_a = m_log,
        "breakpoints_file"_a = breakpoints_file(),
        "file_of_cell"_a = py::cpp_function(file_of_cell), "route"_a = py::cpp_function(route),
        "write"_a = py::cpp_function(write),
        "publish"_a = py::cpp_function(
            [this](const std::string& parent, const std::string& type, const std::string& content,
                   const std::string& metadata,
                   const py::list& buffers) { publish(parent, type, content, metadata, buffers); }),
        "ask"_a = py::cpp_function(
            [this](const std::string& prompt, bool password) { return ask(prompt, password); }),
        "answer"_a =
            py::cpp_function([this](const std::string& id) { return m_prompts.answer(id); }));
}

void interpreter::drain() {
    m_relay.drain();
    m_side_output.flush();
}

void interpreter::publish(const std::string& parent, const std::string& type,
                          const std::string& content, const std::string& metadata,
                          const py::list& buffers) {
    xeus::buffer_sequence copies;
    for (const auto& buffer : buffers) {
        const auto bytes = buffer.cast<std::string_view>();
        copies.emplace_back(bytes.begin(), bytes.end());
    }
    if (type == "error") {
        m_relay.end_cell(); // The failures of workers come before the error that they caused.
    }
    drain();
    m_out.send(type, {parent, metadata, content, std::move(copies)});
}

std::string interpreter::ask(const std::string& prompt, bool password) {
    drain();
    const auto& cell = get_request_context();
    const auto header = m_out.make_header("input_request");
    const json content{{"prompt", prompt}, {"password", password}};
    m_prompts.ask({cell.id(), header, cell.header(), json::object(), content, {}});
    return header.at("msg_id");
}

bool interpreter::answers(std::string_view type) {
    constexpr std::array types{"comm_open",         "comm_msg",         "comm_close",
                               "comm_info_request", "complete_request", "inspect_request",
                               "history_request"};
    return std::ranges::find(types, type) != types.end();
}

void interpreter::begin(const request& incoming) {
    const py::gil_scoped_acquire held;
    handle_signals(); // An interrupt from before this request is not meant for it.
    m_kernel.attr("begin")(*arguments_for(incoming));
    m_busy = true;
}

void interpreter::end() noexcept try {
    m_busy = false;
    const py::gil_scoped_acquire held;
    handle_signals();
    m_kernel.attr("end")();
    note_state();
} catch (const std::exception& error) {
    log("ending a request", error);
}

void interpreter::note_state() {
    m_execution_count = m_ipython_shell.attr("execution_count").cast<int>();
    m_leaving = m_ipython_shell.attr("exit_now").cast<bool>();
}

void interpreter::log(const char* what, const std::exception& error) const {
    os::write_once(m_log,
                   std::string("xspawn: an error while ") + what + ": " + error.what() + "\n");
}

json interpreter::answer() {
    const py::gil_scoped_acquire held;
    json reply;
    try {
        reply = json::parse(m_kernel.attr("answer")().cast<std::string>());
    } catch (const py::error_already_set& error) {
        log("answering a message", error);
        reply = error_reply(error);
    }
    drain();
    return reply;
}

void interpreter::connect_comms(int shell_fd, const comm_source& source) {
    const auto receive = [this](const request& incoming) {
        try {
            m_kernel.attr("receive_during_cell")(*arguments_for(incoming));
        } catch (const py::error_already_set& error) {
            log("handling a widget's message", error);
        }
    };
    const py::gil_scoped_acquire held;
    m_kernel.attr("loop").attr("watch_during_cells")(
        shell_fd, py::cpp_function([source, receive] { source(receive, false); }));
    m_kernel.attr("comms").attr("pass_to_workers_by")(
        py::cpp_function([source, receive] { source(receive, true); }));
}

json interpreter::ask_debugging(const char* method, const json& argument) {
    const py::gil_scoped_acquire held;
    const untraced hidden;
    try {
        const auto answer = m_kernel.attr("debugging").attr("answer")(method, argument.dump());
        return json::parse(answer.cast<std::string>());
    } catch (const py::error_already_set& error) {
        throw std::runtime_error(error.what()); // Ending the original runs Python code too.
    }
}

// The debugger's one request to the main thread.
json interpreter::internal_request_impl(const json& /*content*/) {
    const py::gil_scoped_acquire held;
    try {
        m_kernel.attr("debugging").attr("listen")();
        return json::object();
    } catch (const py::error_already_set& error) {
        return {{"error", error.what()}};
    }
}

void interpreter::give_tasks_a_turn() {
    try {
        const py::gil_scoped_acquire held;
        m_kernel.attr("loop").attr("run_ready_tasks")();
        note_state();
    } catch (const std::exception& error) {
        log("running background tasks", error);
    }
}

void interpreter::idle(std::span<const int> fds) {
    try {
        const py::gil_scoped_acquire held;
        m_kernel.attr("idle")(std::vector(fds.begin(), fds.end()));
        note_state();
    } catch (const std::exception& error) {
        log("running background tasks", error);
        os::wait_readable(fds, std::chrono::seconds(1));
    }
}

json interpreter::execute(const std::string& code, xeus::execute_request_config config,
                          const json& user_expressions) {
    const py::gil_scoped_acquire held;
    json reply;
    try {
        reply = json::parse(m_kernel
                                .attr("execute")(code, config.silent, config.store_history,
                                                 config.allow_stdin, user_expressions.dump())
                                .cast<std::string>());
    } catch (const py::error_already_set& error) {
        reply = error_reply(error);
        publish_execution_error(reply.at("ename"), "", reply.at("traceback"));
    }
    note_state();
    return reply;
}

void interpreter::execute_request_impl(send_reply_callback reply, int /*count*/,
                                       const std::string& code, xeus::execute_request_config config,
                                       json user_expressions) {
    const int pid = os::own_pid();
    auto content = execute(code, config, user_expressions);
    std::fflush(nullptr);
    if (os::own_pid() != pid) {
        std::_Exit(1); // The child of a fork, thrown out of its cell.
    }
    m_relay.end_cell();
    m_side_output.flush();
    reply(std::move(content));
}

json interpreter::kernel_info_request_impl() {
    auto info = xpyt::interpreter::kernel_info_request_impl();
    info["implementation"] = "xspawn";
    info["implementation_version"] = XSPAWN_VERSION;
    info["banner"] = "xspawn " XSPAWN_VERSION ", on xeus-python and Python " PY_VERSION;
    return info;
}

json interpreter::interrupt_request_impl() {
    os::signal_group(os::own_pid(), SIGINT);
    return xeus::create_interrupt_reply();
}

json interpreter::shutdown_request_impl(bool restart) {
    // First, or the interrupt would count as a second press of the stop button, and end a grace.
    m_relay.connect()(relay::request::foresee_end);
    if (m_busy) {
        interrupt_for_shutdown(m_busy);
    }
    return xeus::create_shutdown_reply(restart);
}

void interpreter::set_request_context(xeus::xrequest_context context) {
    const std::scoped_lock lock(m_context_mutex);
    m_context = std::move(context);
}

// NOLINTNEXTLINE(bugprone-exception-escape): xeus declares it so, and only memory can run out.
const xeus::xrequest_context& interpreter::get_request_context() const noexcept {
    thread_local xeus::xrequest_context copy;
    const std::scoped_lock lock(m_context_mutex);
    copy = m_context;
    return copy;
}

void interpreter::finalize() {
    {
        const os::signals_blocked blocked;
        m_relay.connect()(relay::request::shut_down);
    }
    PyGILState_Ensure();
    try {
        m_kernel.attr("prepare_to_end")();
    } catch (const py::error_already_set& error) {
        log("ending threads", error);
    }
    Py_FinalizeEx();
}

} // namespace xspawn::kernel
