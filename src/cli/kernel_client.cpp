#include "cli/kernel_client.hpp"

#include "os/files.hpp"

#include <fmt/chrono.h>
#include <zmq_addon.hpp>

#include <thread>

namespace xspawn::cli {
namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

constexpr std::string_view delimiter = "<IDS|MSG>";

// A socket's path has room for 108 bytes.
fs::path short_temporary_root() {
    const auto root = os::temporary_root();
    return root.string().size() < 60 ? root : "/tmp";
}

} // namespace

kernel_client::kernel_client(const installation& own, listener on_message)
    : m_folder(short_temporary_root()), m_on_message(std::move(on_message)) {
    const auto stem = (m_folder.path() / "k").string();
    const auto file = m_folder.path() / "connection.json";
    os::write_file(file, json{{"transport", "ipc"},
                              {"ip", stem},
                              {"shell_port", 1},
                              {"control_port", 2},
                              {"iopub_port", 3},
                              {"stdin_port", 4},
                              {"hb_port", 5},
                              {"key", ""},
                              {"signature_scheme", "hmac-sha256"}}
                             .dump());
    const auto null = os::open_null();
    const auto log = os::open_to_append(m_folder.path() / "log");
    os::command command{
        own.kernel(file), os::own_environment(), {null.get(), log.get(), log.get()}};
    command.variables["JPY_PARENT_PID"] = std::to_string(os::own_pid());
    m_process.emplace(command);

    m_iopub.set(zmq::sockopt::rcvhwm, 0);
    m_iopub.set(zmq::sockopt::subscribe, "");
    for (int port = 1; auto* socket : {&m_shell, &m_control, &m_iopub}) {
        socket->set(zmq::sockopt::linger, 0);
        socket->set(zmq::sockopt::reconnect_ivl, 10);
        socket->connect(fmt::format("ipc://{}-{}", stem, port++));
    }
    // What is published before the subscription has arrived is lost.
    for (int number = 0; m_idle_after.empty(); ++number) {
        const auto id = "ready " + std::to_string(number);
        send(m_shell, id, "kernel_info_request", json::object());
        while (m_replied_to != id) {
            hear();
        }
        hear();
    }
}

kernel_client::~kernel_client() {
    try {
        send(m_control, "end", "shutdown_request", {{"restart", false}});
    } catch (const std::exception&) {
        return;
    }
    // Its exit handlers may be saving somebody's work.
    for (const auto end = clock::now() + (m_signal != 0 ? 5s : 60s);
         !m_process->exit_code() && clock::now() < end && os::take_signal() == 0;) {
        std::this_thread::sleep_for(5ms);
    }
}

void kernel_client::send(zmq::socket_t& socket, const std::string& id, const char* type,
                         const json& content) {
    const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
    const json header{{"msg_id", id},        {"msg_type", type},
                      {"session", "xspawn"}, {"username", "xspawn"},
                      {"version", "5.3"},    {"date", fmt::format("{:%FT%T}Z", now)}};
    const os::signals_blocked blocked;
    zmq::multipart_t parts;
    for (const auto& part : std::initializer_list<std::string>{
             std::string(delimiter), "", header.dump(), "{}", "{}", content.dump()}) {
        parts.addstr(part);
    }
    parts.send(socket, ZMQ_DONTWAIT);
}

void kernel_client::hear() {
    if (const int signal =
            m_signal == 0 && steady_time() > m_deadline ? SIGALRM : os::take_signal()) {
        if (std::exchange(m_signal, signal) != 0) {
            throw std::runtime_error("interrupted again; the kernel is ended");
        }
        os::signal_process(m_process->pid(), SIGINT);
    }
    std::array<zmq_pollitem_t, 2> items{
        {{m_iopub.handle(), 0, ZMQ_POLLIN, 0}, {m_shell.handle(), 0, ZMQ_POLLIN, 0}}};
    if (zmq_poll(items.data(), 2, 50) <= 0) {
        if (const auto code = m_process->exit_code()) {
            throw std::runtime_error(fmt::format("the kernel {}\n{}", os::describe_exit(*code),
                                                 os::read_file(m_folder.path() / "log")));
        }
        return;
    }
    const bool is_output = items[0].revents != 0;
    zmq::multipart_t parts;
    {
        const os::signals_blocked blocked;
        parts.recv(is_output ? m_iopub : m_shell);
    }
    while (!parts.empty() && parts.popstr() != delimiter) {
    }
    const std::string type = json::parse(parts.peekstr(1)).at("msg_type");
    const auto parent = json::parse(parts.peekstr(2));
    const auto id = parent.is_object() ? parent.value("msg_id", "") : "";
    auto content = json::parse(parts.peekstr(4), nullptr, false);
    if (!is_output) {
        m_replied_to = id;
        m_reply = std::move(content);
    } else if (type == "status" && content["execution_state"] == "idle") {
        m_idle_after = id;
    } else if (content.is_object()) {
        m_on_message(id, type, std::move(content));
    }
}

json kernel_client::execute(const std::string& id, const std::string& code, bool silent) {
    send(m_shell, id, "execute_request",
         {{"code", code},
          {"silent", silent},
          {"store_history", !silent},
          {"allow_stdin", false},
          {"stop_on_error", false},
          {"user_expressions", json::object()}});
    while (m_replied_to != id || m_idle_after != id) {
        if (constexpr double patience = 10; steady_time() > m_deadline + patience) {
            return {{"status", "aborted"}};
        }
        hear();
    }
    return m_reply;
}

} // namespace xspawn::cli
