#include "base/style.hpp"

#include "base/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ctime>

namespace xspawn {
namespace {

bool is_keyword(std::string_view word) {
    constexpr std::string_view keywords =
        " False None True and as assert async await break class continue def del elif else except "
        "finally for from global if import in is lambda nonlocal not or pass raise return try "
        "while with yield ";
    return keywords.find(fmt::format(" {} ", word)) != std::string_view::npos;
}

std::size_t quoted_length(std::string_view text) {
    std::size_t at = 1;
    while (at < text.size() && text[at] != text[0]) {
        at += text[at] == '\\' ? 2U : 1U;
    }
    return std::min(at + 1, text.size());
}

} // namespace

std::string paint(ink colour, std::string_view text) {
    return fmt::format("\x1b[{}m{}\x1b[39m", static_cast<int>(colour), text);
}

std::string highlight(std::string_view line) {
    std::string result;
    while (!line.empty()) {
        std::size_t length = 1;
        if (line[0] == '#') {
            length = line.size();
            result += paint(ink::grey, line);
        } else if (line[0] == '"' || line[0] == '\'') {
            length = quoted_length(line);
            result += paint(ink::yellow, line.substr(0, length));
        } else if (is_identifier_byte(line[0])) {
            length = static_cast<std::size_t>(std::ranges::find_if_not(line, is_identifier_byte) -
                                              line.begin());
            const auto word = line.substr(0, length);
            const bool coloured = is_keyword(word) || (word[0] >= '0' && word[0] <= '9');
            result += coloured ? paint(ink::green, word) : std::string(word);
        } else {
            result += line[0];
        }
        line.remove_prefix(length);
    }
    return result;
}

std::string without_colour(std::string_view text) {
    std::string result;
    for (auto at = text.find("\x1b["); at != text.npos; at = text.find("\x1b[")) {
        result += text.substr(0, at);
        const auto end = text.find_first_not_of("0123456789;", at + 2);
        text.remove_prefix(end == text.npos ? text.size() : end + 1);
    }
    return result.append(text);
}

std::string local_time(double seconds, const char* format) {
    const auto whole = static_cast<std::time_t>(seconds);
    std::tm parts{};
    std::array<char, 48> text{};
    std::strftime(text.data(), text.size(), format, ::localtime_r(&whole, &parts));
    return text.data();
}

std::string duration_text(double seconds) {
    const auto whole = static_cast<long>(seconds);
    if (whole >= 3600) {
        return fmt::format("{} h {} min", whole / 3600, whole % 3600 / 60);
    }
    if (whole >= 60) {
        return fmt::format("{} min {} s", whole / 60, whole % 60);
    }
    return whole >= 1 ? fmt::format("{:.{}f} s", seconds, whole < 10 ? 1 : 0)
                      : fmt::format("{:.0f} ms", seconds * 1000);
}

std::string byte_size(std::size_t bytes) {
    constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB"};
    auto size = static_cast<double>(bytes);
    std::size_t unit = 0;
    for (; size >= 1024 && unit + 1 < units.size(); ++unit) {
        size /= 1024;
    }
    return fmt::format("{:.{}f} {}", size, unit == 0 || size >= 100 ? 0 : 1, units.at(unit));
}

} // namespace xspawn
