// All that an owner and its template say to each other.
#pragma once

#include "base/messages.hpp"
#include "workers/freshness.hpp"

namespace xspawn::workers {

struct template_order {
    // That it was started with. Its own arguments may differ, after a launcher of macOS's.
    std::vector<std::string> command;
    std::vector<std::string> modules;
    std::set<std::string> varying;
    double idle_seconds = 0;
    std::string values;         // A snapshot's path, or empty.
    std::size_t most_bytes = 0; // It exits if it is then larger. 0 is no limit.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(template_order, command, modules, varying, idle_seconds, values,
                                   most_bytes)

// How the reason ends for which an import is left out of the ranks' template alone.
constexpr std::string_view differs_between_ranks = ", which differs between ranks";

namespace to_template {
// First, to a template that is new or a clone. One that cannot fork gets further ones.
constexpr message<void(template_order)> prepare{"prepare"};
// This comes with the socket of a second template, which can import more while this one goes on
// serving, or become a worker. A gate for os::fork_orphan follows. A template that cannot fork gets
// no gate, and moves to that socket itself.
constexpr message<void()> branch{"branch"};
// Such a branch gets this with the stdout and stderr of the worker that it is to become.
constexpr message<void()> work{"work"};
} // namespace to_template

namespace from_template {
// With a reason, the import was unsafe and the template exits.
constexpr message<void(std::string module, std::string why_unsafe)> importing{"importing"};
// When no order is waiting. It has done so many since it last said this.
constexpr message<void(template_origin, int orders)> ready{"ready"};
// This answers `branch`. It is negative if the fork failed or was called off.
constexpr message<void(int pid)> given{"given"};
} // namespace from_template

} // namespace xspawn::workers
