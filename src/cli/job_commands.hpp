// The commands that look at jobs or end them. Each returns the exit code.
#pragma once

#include "cli/installation.hpp"
#include "jobs/job.hpp"

namespace xspawn::cli {

int list_jobs(bool as_json);
int show_logs(const installation& own, const jobs::job& work, bool follows,
              std::optional<int> rank);
int wait_for(const jobs::job& work);
int stop_jobs(const std::vector<std::string>& names, std::optional<double> grace);
int remove_jobs(const std::vector<std::string>& names, bool all_finished);
// Follows a job that is this command's alone, stops it on a signal, and removes it.
int see_through(const installation& own, const jobs::job& work);

} // namespace xspawn::cli
