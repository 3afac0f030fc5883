// The sockets are files in a private folder, so messages need no signature.

#include "cli/exact_json.hpp"
#include "cli/kernel_link.hpp"
#include "os/files.hpp"
#include "os/folder.hpp"
#include "os/program.hpp"

#include <fmt/chrono.h>
#include <zmq_addon.hpp>

namespace xspawn::cli {
namespace {

constexpr std::string_view delimiter = "<IDS|MSG>";

// A socket's path has room for 108 bytes.
fs::path short_temporary_root() {
    const auto root = os::temporary_root();
    return root.string().size() < 60 ? root : "/tmp";
}

class zmq_link final : public kernel_link {
public:
    explicit zmq_link(const installation& own);

    void send(const std::string& id, const std::string& type, const json& content) override;
    std::optional<message> receive() override;
    void interrupt() override { os::signal_process(m_process->pid(), SIGINT); }
    std::optional<std::string> ending() override {
        const auto code = m_process->exit_code();
        return code ? std::optional(os::describe_exit(*code) + "\n" +
                                    os::read_file(m_folder.path() / "log"))
                    : std::nullopt;
    }

private:
    os::private_folder m_folder{short_temporary_root()};
    zmq::context_t m_context;
    zmq::socket_t m_shell{m_context, zmq::socket_type::dealer};
    zmq::socket_t m_control{m_context, zmq::socket_type::dealer};
    zmq::socket_t m_iopub{m_context, zmq::socket_type::sub};
    std::unique_ptr<os::child> m_process;
};

zmq_link::zmq_link(const installation& own) {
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
    m_process = std::make_unique<os::child>(command);

    m_iopub.set(zmq::sockopt::rcvhwm, 0);
    m_iopub.set(zmq::sockopt::subscribe, "");
    for (int port = 1; auto* socket : {&m_shell, &m_control, &m_iopub}) {
        socket->set(zmq::sockopt::linger, 0);
        socket->set(zmq::sockopt::reconnect_ivl, 10);
        socket->connect(fmt::format("ipc://{}-{}", stem, port++));
    }
}

void zmq_link::send(const std::string& id, const std::string& type, const json& content) {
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
    parts.send(type == "shutdown_request" ? m_control : m_shell, ZMQ_DONTWAIT);
}

std::optional<kernel_link::message> zmq_link::receive() {
    std::array<zmq_pollitem_t, 2> items{
        {{m_iopub.handle(), 0, ZMQ_POLLIN, 0}, {m_shell.handle(), 0, ZMQ_POLLIN, 0}}};
    if (zmq_poll(items.data(), 2, 50) <= 0) {
        return std::nullopt;
    }
    const bool is_output = items[0].revents != 0;
    zmq::multipart_t parts;
    {
        const os::signals_blocked blocked;
        parts.recv(is_output ? m_iopub : m_shell);
    }
    while (!parts.empty() && parts.popstr() != delimiter) {
    }
    const auto parent = json::parse(parts.peekstr(2));
    return message{is_output, json::parse(parts.peekstr(1)).at("msg_type"),
                   parent.is_object() ? parent.value("msg_id", "") : "",
                   parse_exactly(parts.peekstr(4), false)};
}

} // namespace

std::unique_ptr<kernel_link> kernel_link::start(const installation& own) {
    return std::make_unique<zmq_link>(own);
}

} // namespace xspawn::cli
