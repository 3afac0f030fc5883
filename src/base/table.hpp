// Tables for magics. The first row holds the titles.
#pragma once

#include <string>
#include <vector>

namespace xspawn {

using table = std::vector<std::vector<std::string>>;

std::string as_text(const table& rows);
// Every cell is escaped: its text stays text.
std::string as_html(const table& rows);
std::string escape_html(const std::string& text);

} // namespace xspawn
