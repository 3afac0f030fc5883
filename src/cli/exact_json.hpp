// JSON whose integers keep all their digits. The parser would make floats of those beyond 64 bits.
// Between these two functions, such an integer is a string that starts with a random mark.
#pragma once

#include "base/messages.hpp"

namespace xspawn::cli {

// If the text is not JSON, this throws, or returns a discarded value if it may not.
json parse_exactly(std::string_view text, bool may_throw = true);
std::string dump_exactly(const json& value, int indent);

} // namespace xspawn::cli
