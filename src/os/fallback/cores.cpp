#include "os/cores.hpp"

#include <algorithm>
#include <thread>

namespace xspawn::os {

int usable_cores() {
    return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

bool can_limit_loaded_libraries() {
    return false;
}

void limit_loaded_libraries(const thread_counts& /*wanted*/) {}

} // namespace xspawn::os
