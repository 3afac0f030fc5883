#include "launch/rank_process.hpp"

#include "os/files.hpp"
#include "relay/shortcut.hpp"
#include "supervise/options.hpp"
#include "supervise/sweep.hpp"

namespace xspawn::launch {
namespace {

using namespace std::chrono_literals;
using supervise::clock;

constexpr const char* boot =
    "__import__('importlib').import_module('xspawn._launch.job_rank').main()";

} // namespace

rank_process::rank_process(const job& work, const std::string& python, const std::string& label,
                           os::environment variables, int listener)
    : m_plan(work.plan()) {
    const auto cell = m_hub.begin_cell();
    const auto workspace = ask(
        {{"op", "open"}, {"guardian", os::own_program().parent_path() / supervise::guardian_name}});
    m_folder = workspace.at("folder").get<std::string>();
    m_token = variables[supervise::session_variable] = workspace.at("token");
    const supervise::options chosen(fs::path(python).parent_path().parent_path(), variables);
    variables.merge(supervise::thread_variables(chosen["threads"]));
    // Labels and the cap are for whoever reads the journal to apply.
    ask({{"op", "configure"},
         {"labels", false},
         {"output_cap", 0},
         {"max_workers", chosen["max_workers"]}});

    const auto null = os::open_null();
    const auto out = os::make_pipe();
    const auto err = os::make_pipe();
    auto line = os::make_stream_sockets();
    auto sockets = os::make_packet_sockets();
    const auto board = supervise::board::make_file();
    const auto shortcut = os::make_memory_file(sizeof(relay::shortcut));
    const bool is_python = m_plan.kind != "command";
    supervise::board(board.get())
        .set(is_python ? supervise::activity::starting : supervise::activity::working, cell);

    os::command command{
        m_plan.command, std::move(variables), {null.get(), out.write.get(), err.write.get()}};
    if (is_python) {
        command.arguments = {python, "-P", "-c", boot};
        command.fds.push_back(sockets.far.get());
    } else {
        command.arguments[0] = os::find_program(command.arguments[0], command.variables);
        command.variables.try_emplace("PYTHONUNBUFFERED", "1"); // Or its log would lag for hours.
        // As a shell would, for a script with no #! line.
        if (const auto start = os::read_part(command.arguments[0], 0, 4);
            !start.empty() && !start.starts_with("#!") && start != "\177ELF") {
            command.arguments.insert(command.arguments.begin(), "/bin/sh");
        }
    }
    // MPICH reaches its launcher through this.
    if (const auto pmi = command.variables.find("PMI_FD"); pmi != command.variables.end()) {
        command.fds.push_back(std::stoi(pmi->second));
        pmi->second = std::to_string(command.fds.size() - 1);
    }
    m_child.emplace(command);
    m_id = ask({{"op", "enrol"},
                {"pid", m_child->pid()},
                {"label", label},
                {"role", "rank"},
                {"why_cold", "it belongs to a job"},
                {"cell", cell},
                {"claimed", true}},
               {out.read.get(), err.read.get(), line.near.get(), board.get(), shortcut.get()});
    if (is_python) {
        std::vector fds{m_hub.link(), board.get(), shortcut.get(), line.far.get()};
        if (listener >= 0) {
            fds.push_back(listener);
        }
        os::deliver(sockets.near.get(),
                    to_text({{"plan", m_plan},
                             {"folder", work.folder()},
                             {"label", label},
                             {"token", m_hub.token()},
                             {"workspace", workspace},
                             {"result_file", result_file()}}),
                    fds);
        m_socket = std::move(sockets.near);
    }
}

json rank_process::ask(json request, std::vector<int> fds) {
    request["ids"] = {m_id};
    const auto reply = supervise::ask(m_hub.link(), std::move(request), std::move(fds)).value();
    if (reply.contains("error")) {
        throw std::runtime_error(reply["error"]);
    }
    return reply["value"];
}

std::set<int> rank_process::living() const {
    supervise::known_processes known;
    return supervise::find_living(m_token, known);
}

void rank_process::poll() {
    // Before the socket is read, so that what it said last is heard.
    const auto code = m_child->exit_code();
    if (m_socket && os::wait_readable(m_socket.get(), 0ms)) {
        os::packet word;
        m_has_returned |= os::collect(m_socket.get(), word);
        if (word.data.empty()) {
            m_socket.close();
        }
    }
    const bool is_command = m_plan.kind == "command";
    if (m_stop_due && (clock::now() >= *m_stop_due || (!is_command && ask({{"op", "answered"}})))) {
        m_stop_due.reset();
        is_command ? m_child->signal(SIGKILL) : void(ask({{"op", "stop"}}));
    }
    if (!code || m_has_ended) {
        return;
    }
    if (!std::exchange(m_is_reaped, true)) {
        ask({{"op", "reaped"}, {"exit_code", *code}});
    }
    // A wrapper script often leaves its work running in the background.
    if (is_command && (m_is_stopping ? m_stop_due.has_value() : code == 0)) {
        if (clock::now() < m_next_search) {
            return;
        }
        m_next_search = clock::now() + (m_is_stopping ? 50ms : 1000ms);
        if (!living().empty()) {
            return;
        }
    }
    m_has_returned |= m_plan.kind != "function" && code == 0 && !m_is_stopping;
    m_has_ended = true;
    m_hub.end_cell();
}

json rank_process::inspect(bool insists) {
    return ask({{"op", "inspect"}, {"insists", insists && m_plan.kind != "command"}}).at(0);
}

json rank_process::failure() {
    auto found = ask({{"op", "failure"}});
    if (found.empty() && m_has_ended && !m_has_returned && !m_is_stopping) {
        diagnose::failure what{"", m_child->pid(),
                               std::chrono::nanoseconds(clock::now().time_since_epoch()).count()};
        what.exit_code = 0;
        found["failure"] = what;
    }
    return found;
}

void rank_process::release() {
    m_socket.close();
}

void rank_process::stop() {
    if (std::exchange(m_is_stopping, true)) {
        return;
    }
    if (m_plan.kind != "command") {
        ask({{"op", "probe"}, {"by_signal", false}});
        m_stop_due = clock::now() + 500ms;
        return;
    }
    // A wrapper's shell would die at once, and tell nothing to the work below it.
    ask({{"op", "expect_end"}});
    for (const int pid : living()) {
        os::signal_process(pid, SIGTERM);
    }
    m_next_search = clock::now();
    m_stop_due = clock::now() + 10s;
}

} // namespace xspawn::launch
