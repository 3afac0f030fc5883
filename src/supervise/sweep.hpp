// Ends every process that descends from a session's workers.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

namespace xspawn::supervise {

// Workers start with this variable set to their session's token. Their descendants inherit it,
// which is how one that left its parent, group and session is still found.
constexpr const char* session_variable = "XSPAWN_SESSION";
constexpr const char* guardian_name = "xspawn-guardian";

struct known_processes {
    std::map<int, std::uint64_t> started; // By pid.
    std::set<std::string> pipes;          // What workers have as stdout; see os::file_behind.
};

// The living processes that a sweep would kill. They become known.
std::set<int> find_living(const std::string& token, known_processes& known);

// Kills the known processes, those that carry the token or write to a worker's pipe, and the
// descendants and process groups of all these. Returns when they have ended, or after a few seconds
// if one cannot be killed.
void sweep(const std::string& token, known_processes known);

} // namespace xspawn::supervise
