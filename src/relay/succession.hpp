// What a relay leaves to another process, so that the workers of one cell can outlive its host.
//
// When the host is asked to end, the relay calls the cell's heir, forgets those workers, and has
// the guardian spare them. The heir's process makes a relay with the same marker, and adopts them.
#pragma once

#include "relay/messages.hpp"

#include <functional>

namespace xspawn::relay {

struct bequeathed_worker {
    int id = 0;
    workers::worker_identity identity;
    bool is_awaited = false;
    std::vector<int> fds; // As worker_channels enrols them. They are not serialized.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(bequeathed_worker, id, identity, is_awaited)

// The descriptors stay the relay's.
struct bequest {
    std::string marker;
    std::size_t most_workers = 0;
    int requests = -1;      // The socket on which the workers' requests arrive.
    std::vector<int> locks; // Of the workspace's folders.
    std::vector<bequeathed_worker> workers;
};

// Returns the pid of the process that has taken over, or 0. It is called in the relay's thread.
using heir = std::function<int(const bequest&)>;

} // namespace xspawn::relay
