// Ends every process that descends from a session's workers.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace xspawn::supervise {

// Workers start with this variable set to their session's token. Their descendants inherit it,
// which is how one that left its parent, group and session is still found.
constexpr const char* session_variable = "XSPAWN_SESSION";

// Start times by pid.
using known_processes = std::map<int, std::uint64_t>;

// Kills the known processes, those that carry the token, and the descendants and process groups of
// both. Returns when they have ended, or after a few seconds if one cannot be killed.
void sweep(const std::string& token, known_processes known);

} // namespace xspawn::supervise
