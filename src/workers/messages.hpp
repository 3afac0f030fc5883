// All that an owner and its template say to each other.
#pragma once

#include "base/messages.hpp"
#include "workers/freshness.hpp"

namespace xspawn::workers {

namespace to_template {
// First, to a template that is new or a clone. `values` is a snapshot's path, or empty.
constexpr message<void(std::vector<std::string> modules, std::set<std::string> varying,
                       double idle_seconds, std::string values)>
    prepare{"prepare"};
// With the socket of the process to be, and for a worker its stdout and stderr. A clone is a second
// template, which can import more while this one goes on serving.
constexpr message<void(bool is_clone)> fork{"fork"};
} // namespace to_template

namespace from_template {
// With a reason, the import was unsafe and the template exits.
constexpr message<void(std::string module, std::string why_unsafe)> importing{"importing"};
constexpr message<void(template_origin)> ready{"ready"};
// Negative if it could not.
constexpr message<void(int pid)> forked{"forked"};
} // namespace from_template

} // namespace xspawn::workers
