#include "base/text.hpp"

#include <fmt/format.h>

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

std::string printable(std::string_view text) {
    std::string result;
    while (!text.empty()) {
        const auto code = static_cast<unsigned char>(text.front());
        // XML also forbids the noncharacters U+FFFE and U+FFFF.
        if (text.starts_with("\xEF\xBF\xBE") || text.starts_with("\xEF\xBF\xBF")) {
            result += text[2] == '\xBE' ? "\\ufffe" : "\\uffff";
            text.remove_prefix(3);
            continue;
        }
        result += code < 0x20 || code == 0x7F ? fmt::format("\\x{:02x}", code)
                                              : std::string(1, text.front());
        text.remove_prefix(1);
    }
    return result;
}

} // namespace xspawn
