#include "workers/workspace.hpp"

#include "base/digest.hpp"
#include "os/packet.hpp"
#include "os/process.hpp"
#include "os/survey.hpp"

namespace xspawn::workers {

workspace::workspace(const std::string& guardian_program) : m_id(random_id()) {
    try {
        m_folders.push_back(std::make_unique<os::private_folder>(os::shared_memory_root()));
    } catch (const std::system_error&) {
        m_folders.clear(); // Values go to the disk instead.
    }
    m_folders.push_back(std::make_unique<os::private_folder>(os::temporary_root()));

    auto sockets = os::make_packet_sockets();
    const auto null = os::open_null();
    os::command command{{guardian_program, std::to_string(os::own_pid()), m_id},
                        os::own_environment(),
                        {sockets.far.get(), null.get(), null.get()},
                        true};
    for (const auto& each : m_folders) {
        command.arguments.push_back(each->path());
    }
    m_guardian = os::spawn(command);
    m_socket = std::move(sockets.near);
}

workspace::~workspace() {
    using namespace std::chrono_literals;
    if (os::deliver(m_socket.get(), "")) {
        // Until it hangs up.
        for (os::packet late;
             os::wait_readable(m_socket.get(), 5s) && os::collect(m_socket.get(), late);) {
        }
    }
    os::kill_and_reap(m_guardian);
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
        os::deliver(m_socket.get(), std::to_string(pid) + " " + std::to_string(facts->started) +
                                        " " + os::file_behind(os::own_pid(), output_pipe));
    }
}

void workspace::take_stock() {
    os::packet done;
    if (os::deliver(m_socket.get(), "?") &&
        os::wait_readable(m_socket.get(), std::chrono::seconds(1))) {
        os::collect(m_socket.get(), done);
    }
}

void workspace::remove_abandoned() {
    os::remove_abandoned_folders(os::temporary_root());
    os::remove_abandoned_folders(os::shared_memory_root());
}

} // namespace xspawn::workers
