#include "os/forking.hpp"

namespace xspawn::os {

std::optional<thread_facts> facts_of_thread(int /*thread*/) {
    return std::nullopt;
}

std::vector<open_descriptor> survey_descriptors() {
    return {};
}

void unshare_offset(int /*fd*/, std::int64_t /*offset*/) {}

std::uint64_t count_forks() {
    return 0;
}

std::vector<span> parts_not_shared(std::string_view memory) {
    return {{0, memory.size()}};
}

} // namespace xspawn::os
