// The process that sees a hosted run through its grace when the kernel restarts or shuts down.
//
// It is the heir of the run's cell (relay/succession.hpp). It asks the ranks to stop, records their
// output, results and outcome as the kernel would have, and ends. It gets these messages on
// descriptor 3, which the kernel closes once it has written the results that it has heard.
#pragma once

#include "jobs/job.hpp"
#include "relay/succession.hpp"

namespace xspawn::jobs {

namespace to_keeper {
// It comes with the job's lock, the relay's socket, and the workspace's locks.
constexpr message<void(int kernel_pid, std::string marker, relay::cell_id, std::size_t most_workers,
                       std::size_t workers_to_follow)>
    run{"run"};
// It comes with the worker's channels and, if `rank` is not negative, the socket for its result.
constexpr message<void(relay::bequeathed_worker, int rank)> worker{"worker"};
} // namespace to_keeper

void keep_job(const job& work);

} // namespace xspawn::jobs
