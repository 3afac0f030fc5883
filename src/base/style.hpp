// How text, sizes and times are shown.
#pragma once

#include <string>
#include <string_view>

namespace xspawn {

enum class ink { red = 31, green = 32, yellow = 33 };

// For a terminal.
std::string paint(ink colour, std::string_view text);
// For reports. No colour of text is legible on both a light and a dark page, so these have none, or
// bring their own background.
std::string bold(std::string_view text);
std::string alarm(std::string_view text);
std::string without_colour(std::string_view text);
// "1.5 GiB"
std::string byte_size(std::size_t bytes);
// "12 ms", "3.4 s", "5 min 6 s", "7 h 8 min"
std::string duration_text(double seconds);
// `seconds` is a wall time, and `format` is strftime's.
std::string local_time(double seconds, const char* format);

} // namespace xspawn
