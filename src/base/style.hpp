// Terminal colours, as IPython uses them in a notebook's own tracebacks.
#pragma once

#include <string>
#include <string_view>

namespace xspawn {

enum class ink { red = 31, green = 32, yellow = 33, blue = 34, cyan = 36, grey = 90 };

std::string paint(ink colour, std::string_view text);
// Colours the keywords, strings, numbers and comment of one line of Python. Pygments would need
// the interpreter's lock, which a report on a crashed worker cannot wait for.
std::string highlight(std::string_view line);
std::string without_colour(std::string_view text);
// "1.5 GiB"
std::string byte_size(std::size_t bytes);
// "12 ms", "3.4 s", "5 min 6 s", "7 h 8 min"
std::string duration_text(double seconds);
// `seconds` is a wall time, and `format` is strftime's.
std::string local_time(double seconds, const char* format);

} // namespace xspawn
