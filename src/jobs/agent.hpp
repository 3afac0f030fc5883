// What an engine starts for each rank: it runs the rank, and tells the supervisor all that becomes
// of it. It leaves only when it is dismissed, so that the engine does not end the other ranks
// before they have been heard.
#pragma once

#include "jobs/job.hpp"

namespace xspawn::jobs {

// Returns the exit code for the engine.
int run_agent(const job& work, const std::string& python);

} // namespace xspawn::jobs
