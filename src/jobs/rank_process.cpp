#include "jobs/rank_process.hpp"

#include "base/options.hpp"
#include "os/files.hpp"
#include "relay/worker_channels.hpp"
#include "workers/sweep.hpp"

namespace xspawn::jobs {
namespace {

using namespace std::chrono_literals;
using workers::clock;
namespace request = relay::request;

constexpr const char* boot =
    "__import__('importlib').import_module('xspawn._programs.job_rank').main()";

} // namespace

rank_process::rank_process(const job& work, const std::string& python, const std::string& label,
                           os::environment variables, int listener)
    : m_plan(work.plan()) {
    const auto cell = m_loop.begin_cell();
    m_loop.record_with(cell,
                       [this, cell](const auto& /*who*/, const auto& type, const json& content) {
                           if (type == "metrics") { // The rest reaches the queue by itself.
                               m_output.publish(cell, type, content);
                           }
                       });
    const auto workspace =
        m_relay(request::open, os::own_program().parent_path() / workers::guardian_name);
    m_folder = workspace.folder;
    m_peeks = peek_folder(m_folder);
    m_workspace_id = variables[session_variable] = workspace.id;
    const options chosen(fs::path(python).parent_path().parent_path(), variables);
    variables.merge(thread_variables(chosen["threads"]));
    // Labels and the cap are for whoever reads the journal to apply.
    m_relay(request::configure, false, 0, chosen["max_workers"]);

    const bool is_python = m_plan.kind != "command";
    const auto null = os::open_null();
    auto sockets = os::make_packet_sockets();
    const relay::worker_channels channels(cell, is_python ? workers::activity::starting
                                                          : workers::activity::working);
    os::command command{m_plan.command,
                        std::move(variables),
                        {null.get(), channels.out.write.get(), channels.err.write.get()}};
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
    m_rank.emplace(
        m_relay,
        channels.enrol(m_relay, {m_child->pid(), label, "rank", "it belongs to a job"}, true));
    if (is_python) {
        auto fds = channels.far_ends();
        fds.push_back(m_relay.socket);
        if (listener >= 0) {
            fds.push_back(listener);
        }
        os::deliver(sockets.near.get(),
                    to_text(json{{"plan", m_plan},
                                 {"folder", work.folder()},
                                 {"label", label},
                                 {"marker", m_loop.marker()},
                                 {"workspace", workspace},
                                 {"peeks", m_peeks.path()},
                                 {"result_file", result_file()}}),
                    fds);
        m_socket = std::move(sockets.near);
    }
}

std::set<int> rank_process::living() const {
    workers::known_processes known;
    return workers::find_living(m_workspace_id, known);
}

void rank_process::poll() {
    // Before the socket is read, so that what it said last is heard.
    const auto code = m_child->exit_code();
    while (m_socket && os::wait_readable(m_socket.get(), 0ms)) {
        os::packet word;
        if (!os::collect(m_socket.get(), word) || word.data.empty()) {
            m_socket.close();
        } else if (word.data == "returned") {
            m_has_returned = true;
        } else if (word.data.starts_with('R') || word.data.starts_with('{')) {
            m_map_packets.push_back(std::move(word.data));
        } else {
            m_result = std::move(word.data);
        }
    }
    if (m_kill_due && clock::now() >= *m_kill_due) {
        m_kill_due.reset();
        m_child->signal(os::sigkill);
    }
    const bool is_over = has_ended(code);
    if (is_over) {
        m_has_returned |= m_plan.kind != "function" && code == 0 && !m_rank->is_stopping;
        m_loop.end_cell();
    }
    m_rank->update(m_has_returned, is_over);
}

bool rank_process::has_ended(std::optional<int> code) {
    if (code && !std::exchange(m_is_reaped, true)) {
        m_relay(request::reaped, m_rank->id(), *code);
    }
    // A wrapper script often leaves its work running in the background.
    const bool is_stopping = m_rank->is_stopping;
    if (!code || m_plan.kind != "command" || (is_stopping ? !m_kill_due : code != 0)) {
        return code.has_value();
    }
    if (clock::now() < m_next_search) {
        return false;
    }
    m_next_search = clock::now() + (is_stopping ? 50ms : 1000ms);
    return living().empty();
}

std::string rank_process::part_of_result(std::size_t offset, std::size_t most) const {
    return m_result.empty() ? os::read_part(result_file(), offset, most)
                            : m_result.substr(offset, most);
}

relay::worker_row rank_process::inspect(bool insists) {
    return m_relay(request::inspect, std::vector{m_rank->id()}, insists && m_plan.kind != "command")
        .at(0);
}

void rank_process::grant(const std::vector<std::int64_t>& indexes) {
    if (m_socket) {
        os::deliver(m_socket.get(), to_text(indexes));
    }
}

void rank_process::release() {
    m_socket.close();
}

void rank_process::stop(bool gently) {
    if (m_plan.kind != "command") {
        m_rank->stop(gently);
    }
    if (std::exchange(m_rank->is_stopping, true)) {
        return;
    }
    // A wrapper's shell would die at once, and tell nothing to the work below it.
    m_relay(request::expect_end, m_rank->id());
    for (const int pid : living()) {
        os::signal_process(pid, SIGTERM);
    }
    m_next_search = clock::now();
    m_kill_due = clock::now() + 10s;
}

} // namespace xspawn::jobs
