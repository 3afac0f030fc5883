// What is shown of jobs from outside: by `xspawn jobs`, and by a notebook's magics.
#pragma once

#include "base/table.hpp"
#include "jobs/job.hpp"

namespace xspawn::jobs {

// With a row of titles.
table table_of(const std::vector<job>& jobs);
json record_of(const job& work);
// As of about a second ago, or of its end. With `only_here`, those that run on this host.
std::vector<relay::worker_row> ranks_of(const job& work, bool only_here);
diagnose::metric_values latest_metrics(const job& work);
std::string stacks_of(const job& work);
std::string timeline_of(const job& work);

} // namespace xspawn::jobs
