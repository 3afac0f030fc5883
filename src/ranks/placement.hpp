// Where a rank stands among the others, and the variables by which torchrun would tell it.
#pragma once

#include "base/messages.hpp"
#include "os/process.hpp"

namespace xspawn::ranks {

struct meeting {
    std::vector<std::string> hosts; // By rank.
    std::string address;            // Of the store, which rank 0 serves.
    int port = 0;
    std::string run_id;
    int attempt = 0;
    int max_restarts = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(meeting, hosts, address, port, run_id, attempt, max_restarts)

// Those that torchrun sets only if they are unset are left out where `inherited` has them.
os::environment rank_variables(const meeting& ranks, int rank, const os::environment& inherited);

// The CUDA devices that ranks with these further variables would see. `program` (xspawn-job) counts
// them, so that the driver stays out of this process. Throws if there is none.
int count_gpus(const std::string& program, const std::string& python,
               const os::environment& variables);

} // namespace xspawn::ranks
