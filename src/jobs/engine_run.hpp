// An engine's processes on this host. Nothing that descends from them outlives their object, or
// the process that holds it.
#pragma once

#include "jobs/engine.hpp"
#include "os/program.hpp"
#include "workers/workspace.hpp"

#include <list>

namespace xspawn::jobs {

class engine_run {
public:
    explicit engine_run(const host_plan& at);

    // Of the first that has ended.
    std::optional<int> any_exit();
    // Whether all have ended within that time.
    bool await(std::chrono::seconds limit);
    void terminate();
    // "the mpi engine"
    const std::string& name() const { return m_name; }

private:
    workers::workspace m_guard;
    std::list<os::child> m_processes;
    std::string m_name;
};

// Adds this host to a running job, and returns the exit code when its part is over.
// An empty `address` is found, as that which reaches the supervisor.
int join_job(const job& work, const fs::path& program, const std::string& python,
             const std::string& address, int node_rank);

} // namespace xspawn::jobs
