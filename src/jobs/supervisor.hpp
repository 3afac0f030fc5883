// The process that runs a job: it starts the engine, hears the agents, and alone writes the job's
// journal, results and outcome. If it is killed, its guardian ends the processes on this host, and
// agents elsewhere end their ranks when they no longer hear from it.
#pragma once

#include "jobs/job.hpp"

namespace xspawn::jobs {

// With an `owner`, the job is stopped if that process ends first, and removed unless it is named or
// in the background. On a full disk this returns only once all is saved, or the job is removed.
void supervise_job(const job& work, int owner);

} // namespace xspawn::jobs
