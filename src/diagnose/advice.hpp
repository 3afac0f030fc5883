// The table of known errors, each with a sentence of cause and cure.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace xspawn::diagnose {

// Advice for every known error that `text` mentions.
std::vector<std::string> advice_for(std::string_view text);
// Whether the error only says that some other process has gone.
bool is_knock_on(std::string_view text);

} // namespace xspawn::diagnose
