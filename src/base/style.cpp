#include "base/style.hpp"

#include "os/clock.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ctime>

namespace xspawn {

std::string paint(ink colour, std::string_view text) {
    return fmt::format("\x1b[{}m{}\x1b[39m", static_cast<int>(colour), text);
}

std::string bold(std::string_view text) {
    return fmt::format("\x1b[1m{}\x1b[22m", text);
}

std::string alarm(std::string_view text) {
    return fmt::format("\x1b[38;2;255;255;255;48;2;178;43;49m{}\x1b[39;49m", text);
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
    const auto parts = os::local_parts(static_cast<std::time_t>(seconds));
    std::array<char, 48> text{};
    std::strftime(text.data(), text.size(), format, &parts);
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
