#include "workers/template_server.hpp"

#include "os/cuda.hpp"
#include "os/files.hpp"
#include "os/huge_pages.hpp"
#include "os/survey.hpp"
#include "workers/fork_threads.hpp"

#include <algorithm>
#include <cstdlib>

namespace xspawn::workers {
namespace {

bool is_harmless(const std::string& file) {
    return file == "/dev/null" || file == "/dev/urandom" || file == "/dev/random";
}

bool names_a_gpu(std::string_view list) {
    return list.starts_with("GPU-") || list.starts_with("MIG-") ||
           (!list.empty() && std::isdigit(list.front()) != 0);
}

void silence_streams() {
    const auto null = os::open_null();
    os::redirect(null.get(), 1);
    os::redirect(null.get(), 2);
}

} // namespace

template_server::template_server(os::descriptor socket, template_host& host)
    : m_socket(std::move(socket)), m_host(host) {
    m_made.traits = os::inherited_traits();
    m_made.at_start = os::own_environment();
}

void template_server::prepare(const template_order& order) {
    const auto& [command, modules, varying, idle_seconds, values, most_bytes] = order;
    m_made.command = command;
    m_varying = varying;
    m_idle_limit = std::chrono::milliseconds(static_cast<std::int64_t>(1000 * idle_seconds));
    m_own_files = os::open_files();
    m_package.clear();
    for (const auto& name : modules) {
        // Packages first, so that the blame falls on the right one.
        for (std::size_t end = 0; end != name.npos;) {
            end = name.find('.', end + 1);
            import_or_exit(name.substr(0, end));
        }
    }
    if (!values.empty()) {
        exit_if_unsafe("values", m_host.load_values(values));
    }
    ++m_orders_done;
    if (os::wait_readable(m_socket.get(), {})) {
        return; // With another order.
    }
    m_host.describe(m_made);
    m_made.after_imports = os::own_environment();
    // Stamps taken by an earlier template stay: they date the modules that it loaded.
    for (auto& [path, stamp] : m_made.files) {
        stamp = stamp != 0 ? stamp : os::change_stamp(path);
    }
    for (const auto& path : m_made.search_path) {
        m_made.folders.try_emplace(path, os::change_stamp(path));
    }
    const auto facts = os::facts_of(os::own_pid()).value_or(os::process_facts{});
    m_made.memory_bytes = std::max(facts.resident_bytes, facts.committed_bytes);
    tell(m_socket.get(), from_template::ready(m_made, std::exchange(m_orders_done, 0)));
    if (most_bytes > 0 && m_made.memory_bytes > most_bytes) {
        leave();
    }
}

void template_server::import_or_exit(const std::string& name) {
    if (m_host.has_module(name)) {
        return;
    }
    // Said first, in case the import kills us. Not for every module: nobody may be listening yet.
    if (const auto package = name.substr(0, name.find('.'));
        package != std::exchange(m_package, package)) {
        tell(m_socket.get(), from_template::importing(name, ""));
    }
    exit_if_unsafe(name, m_host.import_module(name));
}

void template_server::exit_if_unsafe(const std::string& name, std::string why) {
    for (const auto& variable : m_host.take_variables_read()) {
        m_made.variables_read.insert(variable);
        if (m_varying.contains(variable)) {
            why = "reads " + variable + std::string(differs_between_ranks);
        }
    }
    if (why.empty()) {
        why = hazard();
    }
    if (!why.empty()) {
        tell(m_socket.get(), from_template::importing(name, why));
        m_host.discard();
        std::_Exit(0);
    }
}

void template_server::leave() {
    if (!os::can_adopt()) { // Else its workers may still need what its imports have made.
        m_host.discard();
    }
    os::remove_remains_of(os::own_pid());
    std::_Exit(0);
}

std::string template_server::hazard() {
    if (os::cuda_initialised()) {
        return "initialises CUDA";
    }
    // A driver that has found no device says that it is not initialised, but will not look again.
    if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
        visible != nullptr && !names_a_gpu(visible) && os::cuda_is_loaded()) {
        return "loads CUDA's driver while the GPUs are hidden";
    }
    if (!os::can_adopt()) {
        return {};
    }
    for (const auto& file : os::open_files()) {
        if (!is_harmless(file) && std::ranges::find(m_own_files, file) == m_own_files.end()) {
            return "keeps " + file + " open";
        }
    }
    return threads_lost_in_fork(foreign_threads({})).empty() ? "" : "starts a thread";
}

// Pages that a running worker shares are left for a later pause.
void template_server::compact_while_idle() {
    using namespace std::chrono_literals;
    if (os::can_adopt() && !os::wait_readable(m_socket.get(), 200ms)) {
        os::merge_into_huge_pages([this] { return !os::wait_readable(m_socket.get(), 0ms); });
    }
}

std::optional<received> template_server::await_request() {
    // Windows does not let a folder go while it is a process's current one.
    std::error_code ignored;
    const auto folder =
        os::can_adopt() ? std::filesystem::path() : std::filesystem::current_path(ignored);
    if (!folder.empty()) {
        std::filesystem::current_path(folder.root_path(), ignored);
    }
    compact_while_idle();
    auto request =
        os::wait_readable(m_socket.get(), m_idle_limit) ? hear(m_socket.get()) : std::nullopt;
    if (!folder.empty()) {
        std::filesystem::current_path(folder, ignored);
    }
    return request;
}

bool template_server::branch_off(std::span<const os::descriptor> fds) {
    if (!os::can_adopt()) {
        return tell(m_socket.get(), from_template::given(os::own_pid()));
    }
    int pid = -1;
    m_host.before_fork();
    try {
        pid = os::fork_orphan(fds.back().get());
    } catch (const std::system_error&) { // NOLINT: its owner starts the worker cold.
    }
    m_host.after_fork(pid == 0);
    if (pid != 0) {
        tell(m_socket.get(), from_template::given(pid));
    }
    return pid == 0;
}

os::descriptor template_server::run() {
    // A branch is about to be used, however long its owner takes to pack a worker's values.
    bool is_new_branch = false;
    while (auto request = is_new_branch ? hear(m_socket.get()) : await_request()) {
        is_new_branch = false;
        if (to_template::prepare.matches(request->fields)) {
            prepare(std::get<0>(to_template::prepare.read(request->fields)));
        } else if (to_template::work.matches(request->fields)) {
            os::redirect(request->fds.at(0).get(), 1);
            os::redirect(request->fds.at(1).get(), 2);
            return std::move(m_socket);
        } else if (branch_off(request->fds)) {
            os::lead_process_group();
            m_socket = std::move(request->fds.at(0));
            is_new_branch = true;
        }
    }
    leave();
}

os::descriptor template_server::fork_own_template(int& pid, std::span<const int> not_inherited) {
    auto sockets = os::make_packet_sockets();
    m_host.before_fork();
    try {
        pid = os::fork_child();
    } catch (const std::system_error&) {
        m_host.after_fork(false);
        throw;
    }
    m_host.after_fork(pid == 0);
    if (pid > 0) {
        return std::move(sockets.near);
    }
    sockets.near.close();
    for (const int fd : not_inherited) {
        os::descriptor(fd).close();
    }
    os::lead_process_group();
    silence_streams();
    m_socket = std::move(sockets.far);
    return run();
}

} // namespace xspawn::workers
