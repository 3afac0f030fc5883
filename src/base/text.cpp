#include "base/text.hpp"

#include <algorithm>

namespace xspawn {

std::vector<std::string> split_lines(std::string_view text) {
    std::vector<std::string> lines;
    while (!text.empty()) {
        const auto end = std::min(text.find_first_of("\r\n"), text.size());
        lines.emplace_back(text.substr(0, end));
        const std::size_t ending = text.substr(end).starts_with("\r\n") ? 2 : 1;
        text.remove_prefix(std::min(end + ending, text.size()));
    }
    return lines;
}

bool is_identifier_byte(char byte) {
    const auto value = static_cast<unsigned char>(byte);
    return value >= 0x80 || value == '_' || (value >= '0' && value <= '9') ||
           (value >= 'a' && value <= 'z') || (value >= 'A' && value <= 'Z');
}

std::vector<std::string> identifiers_in(std::string_view text) {
    std::vector<std::string> words;
    for (auto at = text.begin(); at != text.end();) {
        const auto start = std::find_if(at, text.end(), is_identifier_byte);
        at = std::find_if_not(start, text.end(), is_identifier_byte);
        if (start != at && (*start < '0' || *start > '9')) {
            words.emplace_back(start, at);
        }
    }
    return words;
}

} // namespace xspawn
