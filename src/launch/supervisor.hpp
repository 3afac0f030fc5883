// The process that runs a job: it starts the engine, hears the agents, and alone writes the job's
// journal, results and outcome. If it is killed, its guardian ends the processes on this host, and
// agents elsewhere end their ranks when they no longer hear from it.
#pragma once

#include "launch/job.hpp"

namespace xspawn::launch {

// With an `owner`, the job is stopped and removed if that process ends first.
void supervise_job(const job& work, int owner);
// Adds this host to a running job, and returns the exit code when its part is over.
// An empty `address` is found, as that which reaches the supervisor.
int join_job(const job& work, const fs::path& program, const std::string& python,
             const std::string& address, int node_rank);

} // namespace xspawn::launch
