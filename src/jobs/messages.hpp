// All that a job's supervisor and its agents say to each other.
#pragma once

#include "ranks/attempt.hpp"
#include "ranks/placement.hpp"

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
} // namespace from_agent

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
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(orders, stop, dismiss, release, insists, go, stops_gently,
                                   stop_at, peeks)

} // namespace xspawn::jobs
