#include "interpreter.hpp"

#include "os/process.hpp"

#include <xeus/xhelper.hpp>
#include <xeus/xinput.hpp>

#include <cstdio>

namespace xspawn::kernel {
namespace {

using namespace pybind11::literals;

py::object read_input(const std::string& prompt, bool password) {
    std::optional<std::string> answer;
    try {
        const py::gil_scoped_release released;
        answer = xeus::blocking_input_request(prompt, password);
    } catch (const input_interrupted&) {
        if (PyErr_CheckSignals() != 0) {
            throw py::error_already_set();
        }
    }
    return answer ? py::object(py::str(*answer)) : py::none();
}

} // namespace

interpreter::interpreter(relay::hub& hub, int log)
    : xpyt::interpreter(false, true), m_hub(hub), m_log(log) {}

void interpreter::instanciate_ipython_shell() {
    m_ipython_shell_app = py::module_::import("xspawn._shell").attr("KernelApp")();
}

void interpreter::configure_impl() {
    xpyt::interpreter::configure_impl();
    const py::gil_scoped_acquire held;
    const py::cpp_function publish_error([this](const std::string& text) {
        const auto error = json::parse(text);
        m_hub.end_cell();
        publish_execution_error(error.at("ename"), error.at("evalue"), error.at("traceback"));
    });
    m_ipython_shell.attr("connect")("hub"_a = py::capsule(&m_hub, "xspawn.hub"), "log"_a = m_log,
                                    "publish_error"_a = publish_error,
                                    "read_input"_a = py::cpp_function(read_input));
}

void interpreter::handle_signals() {
    const py::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) {
        PyErr_Clear(); // No cell runs that it could be raised in.
    }
}

json interpreter::execute(const std::string& code, xeus::execute_request_config config,
                          const json& user_expressions) {
    const py::gil_scoped_acquire held;
    handle_signals(); // An interrupt from before this request is not meant for it.
    json reply;
    try {
        reply = json::parse(m_ipython_shell
                                .attr("execute")(code, config.silent, config.store_history,
                                                 config.allow_stdin, user_expressions.dump())
                                .cast<std::string>());
    } catch (const py::error_already_set& error) {
        const std::string name = PyExceptionClass_Name(error.type().ptr());
        publish_execution_error(name, "", {error.what()});
        reply = xeus::create_error_reply(name, "", {error.what()});
    }
    handle_signals();
    m_execution_count = m_ipython_shell.attr("execution_count").cast<int>();
    return reply;
}

void interpreter::execute_request_impl(send_reply_callback reply, int /*count*/,
                                       const std::string& code, xeus::execute_request_config config,
                                       json user_expressions) {
    const int pid = os::own_pid();
    m_executing = true;
    auto content = execute(code, config, user_expressions);
    m_executing = false;
    std::fflush(nullptr);
    if (os::own_pid() != pid) {
        std::_Exit(0); // The child of an os.fork() in the cell has run to the cell's end.
    }
    m_hub.end_cell();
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
    if (m_executing) {
        os::signal_process(os::own_pid(), SIGINT);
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
    supervise::ask(m_hub.link(), {{"op", "shut_down"}});
    PyGILState_Ensure();
    Py_FinalizeEx();
}

} // namespace xspawn::kernel
