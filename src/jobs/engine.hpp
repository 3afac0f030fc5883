// An engine starts one agent for each rank, wherever it puts them. All else is the same for all:
// the agents run the ranks, and report to the supervisor.
#pragma once

#include "jobs/contact.hpp"
#include "jobs/job.hpp"

namespace xspawn::jobs {

// One host's part in a job.
struct host_plan {
    manifest plan;
    fs::path folder;
    contact supervisor;
    std::string program; // xspawn-job
    std::string python;
    std::string address;
    int node_rank = 0;
    bool is_supervisors = true;

    std::vector<std::string> agent() const { return {program, "agent", folder.string(), python}; }
};

struct invocation {
    std::vector<std::string> arguments;
    os::environment variables; // On top of the job's.
};

struct rank_position {
    int rank = 0; // A helper that is no rank, such as a scheduler, comes after the last.
    int world = 0;
};

class engine {
public:
    virtual ~engine() = default;

    // Throws, with the cure, if it is not installed or cannot do this.
    virtual void check(const manifest& plan) const = 0;
    virtual std::vector<invocation> start(const host_plan& at) const = 0;
    // In an agent, from the variables that the engine gave it.
    virtual rank_position position_of(const manifest& plan, os::environment variables) const = 0;

    virtual bool may_leave_host(const manifest& plan) const { return plan.nnodes > 1; }
    // Whether other hosts come by `xspawn join`.
    virtual bool is_joined() const { return false; }
    // Whether it gives the ranks torch's variables, and restarts them, by itself.
    virtual bool is_elastic() const { return false; }
    virtual int helpers() const { return 0; }
    // Whether it follows its own SIGTERM with SIGKILL, when the ranks have had their time.
    virtual bool gives_notice() const { return false; }
    // How often its queue has taken the job back to run it again; nothing once the job has left it.
    virtual std::optional<int> requeues(const manifest& /*plan*/) const { return {}; }
    // What ends a job that killing our own processes does not.
    virtual std::vector<std::string> cancel(const manifest& /*plan*/) const { return {}; }
};

const std::vector<std::string>& engine_names();
const engine& engine_named(const std::string& name);
// Throws where the platform has no supervisors.
void require_jobs();
// Throws std::invalid_argument or std::runtime_error unless the job can start.
void check_plan(const manifest& plan);
// The launcher's variables, and the job's.
os::environment variables_for(const manifest& plan);

} // namespace xspawn::jobs
