// Lines and identifiers in text.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace xspawn {

// Without their line ends.
std::vector<std::string> split_lines(std::string_view text);
// Any byte outside ASCII counts as a letter.
bool is_identifier_byte(char byte);
// The words of `text` that could be Python names.
std::vector<std::string> identifiers_in(std::string_view text);
// The text with each control character written as an escape, such as \x1b. It is then one line,
// which a terminal does not obey and XML accepts.
std::string printable(std::string_view text);

} // namespace xspawn
