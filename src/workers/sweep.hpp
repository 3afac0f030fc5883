// Ends every process that descends from a session's workers.
#pragma once

#include "base/options.hpp"
#include <cstdint>
#include <map>
#include <set>
#include <string>

namespace xspawn::workers {

constexpr const char* guardian_name = "xspawn-guardian";

struct known_processes {
    std::map<int, std::uint64_t> started; // By pid.
    std::set<std::string> pipes;          // What workers have as stdout; see os::file_behind.
    std::set<int> spared;                 // With their descendants.
};

// The living processes that a sweep would kill. They become known.
std::set<int> find_living(const std::string& session_id, known_processes& known);

// Kills the known processes, those that carry the id or write to a worker's pipe, and the
// descendants and process groups of all these. Returns when they have ended, or after a few seconds
// if one cannot be killed.
void sweep(const std::string& session_id, known_processes known);

} // namespace xspawn::workers
