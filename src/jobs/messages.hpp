// All that a job's supervisor and its agents say to each other.
#pragma once

#include "ranks/attempt.hpp"
#include "ranks/map_progress.hpp"
#include "ranks/placement.hpp"

namespace xspawn::ranks {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(oldest_item, index, description, seconds)
} // namespace xspawn::ranks

namespace xspawn::jobs {

struct arrival {
    int rank = 0;
    int world = 0;
    std::string host;
    // From rank 0: where it serves the store.
    std::string address;
    int port = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(arrival, rank, world, host, address, port)

namespace from_agent {
constexpr message<void(arrival)> hello{"hello"};
constexpr message<void(ranks::rank_state, std::string bars, std::size_t result_size)> status{
    "status"};
// For the journal.
constexpr message<void(std::string type, json content)> output{"output"};
constexpr message<void(std::string next_bytes)> result{"result"};
constexpr message<void(std::string question_id, std::string bytes)> peeked{"peeked"};
// These are for a map; see item_dealer.hpp. The answer to a claim is the `grant` of its number.
constexpr message<void(int number, std::size_t wanted)> claim{"claim"};
constexpr message<void(std::string next_bytes, bool is_last)> records{"records"};
constexpr message<void(std::optional<ranks::oldest_item>)> oldest{"oldest"};
} // namespace from_agent

struct item_grant {
    int number = 0;
    std::vector<std::int64_t> indexes;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(item_grant, number, indexes)

// The supervisor's one message. It is a state and not an event, so none can be missed.
struct orders {
    bool stop = false;
    bool dismiss = false; // All is over.
    bool release = false;
    bool insists = false; // On answers to probes.
    // Once the ranks may start. It has no hosts if the engine places them by itself.
    std::optional<ranks::meeting> go;
    bool stops_gently = false;
    std::vector<std::int64_t> stop_at;        // By rank, or none. See attempt::stop_at.
    std::map<std::string, std::string> peeks; // The open questions. See peeks.hpp.
    item_grant grant;                         // For this agent's latest claim.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(orders, stop, dismiss, release, insists, go, stops_gently,
                                   stop_at, peeks, grant)

} // namespace xspawn::jobs
