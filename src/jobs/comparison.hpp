// Several jobs side by side: the parameters in which they differ, and their curves on shared axes.
#pragma once

#include "jobs/job.hpp"

namespace xspawn::jobs {

// For each job, a text such as "lr=0.1, optimizer=adam". A parameter is named if it has several
// values among these jobs, or if another run of the same function lacks it.
std::vector<std::string> differing_params(const std::vector<job>& jobs);

// The data of a Jupyter display, with a line for each job that has reported the metric: at each
// step, the mean over its workers. Throws std::invalid_argument, naming their metrics, if none has.
json plot_of(const std::vector<job>& jobs, const std::string& metric);

} // namespace xspawn::jobs
