// How a map has ended, according to its items: the first failure, with equal ones folded.
#pragma once

#include "jobs/item_store.hpp"
#include "ranks/attempt.hpp"

namespace xspawn::jobs {

// It heads the payload of a failure; see item_log.hpp.
struct item_failure {
    std::string type;    // The exception's.
    std::string message; // Its first line.
    std::string place;   // Where it was raised. Failures of one type and place count as equal.
    std::string item;    // A short description.
    std::string report;  // Coloured.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(item_failure, type, message, place, item, report)

item_failure failure_in(std::string_view payload);

// `ended` tells what became of the workers. It is "succeeded" if they went through all the items,
// whether or not some of those failed.
ranks::outcome conclude_map(const item_table& items, ranks::outcome ended);

} // namespace xspawn::jobs
