#include "diagnose/svg.hpp"

#include "base/table.hpp"
#include "base/text.hpp"

#include <fmt/format.h>

namespace xspawn::diagnose::svg {

std::string text(double x, double y, const char* anchor, const std::string& words) {
    return fmt::format(R"(<text x="{:.0f}" y="{:.0f}" text-anchor="{}">{}</text>)", x, y, anchor,
                       escape_html(printable(words)));
}

std::string box(double x, double y, double width, double height, const char* colour) {
    return fmt::format(R"(<rect x="{:.1f}" y="{:.0f}" width="{:.1f}" height="{:.0f}" fill="{}"/>)",
                       x, y, width, height, colour);
}

std::string image(double width, double height, const std::string& body, const std::string& title) {
    const auto source = fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0:.0f} {1:.0f}" width="{0:.0f}" )"
        R"(height="{1:.0f}" fill="#222" font-family="sans-serif" font-size="12">{2}{3}</svg>)",
        width, height, box(0, 0, width, height, "#fff"), body);
    std::string address;
    for (const char byte : source) {
        const auto code = static_cast<unsigned char>(byte);
        const bool is_special = code < 0x20 || code > 0x7E ||
                                std::string_view("<>&#%'\\").find(byte) != std::string_view::npos;
        address += byte == '"'  ? "'"
                   : is_special ? fmt::format("%{:02X}", code)
                                : std::string(1, byte);
    }
    return fmt::format(R"(<img alt="{}" width="{:.0f}" src="data:image/svg+xml,{}">)",
                       escape_html(printable(title)), width, address);
}

} // namespace xspawn::diagnose::svg
