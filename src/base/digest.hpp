// Content addresses.
#pragma once

#include <string>
#include <string_view>

namespace xspawn {

// 32 hexadecimal digits. Not proof against forgery: all that is hashed is the user's own.
std::string digest(std::string_view data);
// A digest of a few spread-out pieces: quick at any size, and blind to small changes.
std::string sample_digest(std::string_view data);
// 32 hexadecimal digits that nobody can guess.
std::string random_id();

} // namespace xspawn
