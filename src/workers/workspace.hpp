// A session's private folders, and the guardian that clears up after it.
//
// The guardian is a small process outside the kernel's group. When the kernel ends in any way, or
// the workspace is destroyed, it sweeps the workers and removes the folders.
#pragma once

#include "os/folder.hpp"

#include <map>
#include <memory>
#include <vector>

namespace xspawn::workers {

class workspace {
public:
    explicit workspace(const std::string& guardian_program);
    workspace(const workspace&) = delete;
    workspace& operator=(const workspace&) = delete;
    // Returns when nothing is left, but what has an heir.
    ~workspace();

    const std::string& id() const { return m_id; }
    const std::filesystem::path& folder() const { return m_folders.back()->path(); }
    // Shared memory first, if there is any.
    std::vector<std::filesystem::path> value_folders() const;
    // Tells the guardian of a worker. A plain fork of the kernel does not carry the id.
    void guard(int pid, int output_pipe = -1);
    // Has it note the workers' descendants now, while their parents are there to show whose they
    // are.
    void take_stock();

    // The `spared` workers and the folders stay until the process `heir` has ended. It must hold
    // copies of the `locks`.
    void leave_to(int heir, const std::vector<int>& spared);
    std::vector<int> locks() const;

    // Replaces a guardian that has been killed, which shows in its socket's being readable.
    void keep_guarded();
    int guardian_socket() const { return m_socket.get(); }

    // Throws if this host will not let a workspace, or a worker's channels, be made.
    static void try_out(const std::string& guardian_program);
    static void remove_abandoned();

private:
    void start_guardian();

    std::string m_id;
    std::string m_program;
    std::map<int, std::string> m_told; // By pid, what a new guardian must hear.
    std::vector<std::unique_ptr<os::private_folder>> m_folders;
    os::descriptor m_socket;
    int m_guardian = 0;
    bool m_has_heir = false;
    std::chrono::steady_clock::time_point m_next_try;
};

} // namespace xspawn::workers
