#include "base/table.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace xspawn {
namespace {

std::size_t width_of(const std::string& text) {
    return static_cast<std::size_t>(std::ranges::count_if(
        text, [](char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80U; }));
}

} // namespace

std::string escape_html(const std::string& text) {
    std::string result;
    for (const char byte : text) {
        const bool special = std::string_view("<>&\"'$").find(byte) != std::string_view::npos;
        result += special ? fmt::format("&#{};", static_cast<int>(byte)) : std::string(1, byte);
    }
    return result;
}

std::string as_text(const table& rows) {
    std::vector<std::size_t> widths;
    for (const auto& row : rows) {
        widths.resize(std::max(widths.size(), row.size()));
        for (std::size_t column = 0; column < row.size(); ++column) {
            widths[column] = std::max(widths[column], width_of(row[column]));
        }
    }
    std::string text;
    for (const auto& row : rows) {
        std::string line;
        for (std::size_t column = 0; column < row.size(); ++column) {
            line += row[column] + std::string(widths[column] - width_of(row[column]) + 2, ' ');
        }
        text += (text.empty() ? "" : "\n") + line.substr(0, line.find_last_not_of(' ') + 1);
    }
    return text;
}

std::string as_html(const table& rows) {
    std::string html = "<table>";
    for (const auto& row : rows) {
        const auto* tag = &row == &rows.front() ? "th" : "td";
        html += "<tr>";
        for (const auto& text : row) {
            html += fmt::format("<{0} style=\"text-align:left\">{1}</{0}>", tag, escape_html(text));
        }
        html += "</tr>";
    }
    return html + "</table>";
}

} // namespace xspawn
