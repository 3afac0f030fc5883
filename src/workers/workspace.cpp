#include "workers/workspace.hpp"

#include "base/digest.hpp"
#include "os/mapping.hpp"
#include "os/packet.hpp"
#include "os/program.hpp"
#include "os/survey.hpp"
#include "workers/sweep.hpp"

namespace xspawn::workers {

workspace::workspace(const std::string& guardian_program)
    : m_id(random_id()), m_program(guardian_program) {
    try {
        if (const auto root = os::shared_memory_root(); !root.empty()) {
            m_folders.push_back(std::make_unique<os::private_folder>(root));
        }
    } catch (const std::system_error&) {
        m_folders.clear(); // Values go to the disk instead.
    }
    m_folders.push_back(std::make_unique<os::private_folder>(os::temporary_root()));
    start_guardian();
}

void workspace::start_guardian() {
    auto sockets = os::make_packet_sockets();
    const auto null = os::open_null();
    os::command command{{m_program, std::to_string(os::own_pid()), m_id},
                        os::own_environment(),
                        {sockets.far.get(), null.get(), null.get()},
                        true,
                        true};
    for (const auto& each : m_folders) {
        command.arguments.push_back(each->path().string());
    }
    // The owner may be killed as soon as the guardian runs, so what surely fits into the socket is
    // sent before that.
    constexpr int most_in_advance = 32;
    std::erase_if(m_told, [](const auto& entry) { return !os::exists(entry.first); });
    auto next = m_told.begin();
    for (int count = 0; count < most_in_advance && next != m_told.end(); ++count, ++next) {
        os::deliver(sockets.near.get(), next->second);
    }
    m_guardian = os::spawn(command);
    m_socket = std::move(sockets.near);
    for (; next != m_told.end(); ++next) {
        os::deliver(m_socket.get(), next->second);
    }
}

void workspace::keep_guarded() {
    using namespace std::chrono_literals;
    if (os::packet late;
        m_socket && os::wait_readable(m_socket.get(), 0ms) && !os::collect(m_socket.get(), late)) {
        m_socket.close();
        os::kill_and_reap(std::exchange(m_guardian, 0));
    }
    // One that cannot run is not tried without pause.
    if (!m_socket && std::chrono::steady_clock::now() >= m_next_try) {
        m_next_try = std::chrono::steady_clock::now() + 1s;
        start_guardian();
    }
}

workspace::~workspace() {
    using namespace std::chrono_literals;
    if (!m_socket) {
        sweep(m_id, {});
        return;
    }
    if (os::deliver(m_socket.get(), "")) {
        // Until it hangs up.
        for (os::packet late;
             os::wait_readable(m_socket.get(), 5s) && os::collect(m_socket.get(), late);) {
        }
    }
    if (!m_has_heir) {
        os::kill_and_reap(m_guardian);
    }
}

void workspace::leave_to(int heir, const std::vector<int>& spared) {
    auto text = "heir " + std::to_string(heir);
    for (const int pid : spared) {
        text += " " + std::to_string(pid);
    }
    if (m_socket && os::deliver(m_socket.get(), text)) {
        m_has_heir = true;
        for (const auto& each : m_folders) {
            each->disown();
        }
    }
}

std::vector<int> workspace::locks() const {
    std::vector<int> fds;
    fds.reserve(m_folders.size());
    for (const auto& each : m_folders) {
        fds.push_back(each->lock());
    }
    return fds;
}

std::vector<std::filesystem::path> workspace::value_folders() const {
    std::vector<std::filesystem::path> paths;
    paths.reserve(m_folders.size());
    for (const auto& each : m_folders) {
        paths.push_back(each->path());
    }
    return paths;
}

void workspace::guard(int pid, int output_pipe) {
    if (const auto facts = os::facts_of(pid)) {
        constexpr std::size_t now_and_then = 256;
        if (m_told.size() % now_and_then == 0) {
            std::erase_if(m_told, [](const auto& entry) { return !os::exists(entry.first); });
        }
        m_told[pid] = std::to_string(pid) + " " + std::to_string(facts->started) + " " +
                      os::file_behind(os::own_pid(), output_pipe);
        if (m_socket) {
            os::deliver(m_socket.get(), m_told[pid]);
        }
    }
}

void workspace::take_stock() {
    os::packet done;
    if (m_socket && os::deliver(m_socket.get(), "?") &&
        os::wait_readable(m_socket.get(), std::chrono::seconds(1))) {
        os::collect(m_socket.get(), done);
    }
}

void workspace::try_out(const std::string& guardian_program) {
    const auto sockets = os::make_packet_sockets();
    const os::private_folder folder(os::temporary_root());
    const auto file = os::make_memory_file(1);
    const os::mapping memory(file.get(), os::mapping::sharing::shared);
    const auto [code, text] = os::run_briefly({guardian_program}, std::chrono::seconds(30));
    if (code != 0) {
        throw std::runtime_error(guardian_program + " " + os::describe_exit(code) + " " + text);
    }
}

void workspace::remove_abandoned() {
    os::remove_abandoned_folders(os::temporary_root());
    os::remove_abandoned_folders(os::shared_memory_root());
}

} // namespace xspawn::workers
