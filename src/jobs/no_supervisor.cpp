// In place of the supervisor's files, where the platform has no jobs.

#include "jobs/engine_run.hpp"

namespace xspawn::jobs {

int join_job(const job& /*work*/, const fs::path& /*program*/, const std::string& /*python*/,
             const std::string& /*address*/, int /*node_rank*/) {
    require_jobs();
    return 1;
}

} // namespace xspawn::jobs
