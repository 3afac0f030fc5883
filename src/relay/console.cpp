#include "relay/console.hpp"

#include "base/style.hpp"
#include "base/text.hpp"
#include "os/files.hpp"

#include <fmt/format.h>

#include <cstdlib>

namespace xspawn::relay {
namespace {

// Notebook files keep long text as a list of lines.
std::string text_in(const json& value) {
    std::string text;
    for (const auto& part : value.is_array() ? value : json::array({value})) {
        text += part.is_string() ? part.get<std::string>() : "";
    }
    return text;
}

std::string plain_form(const json& data) {
    auto text = text_in(data.value("text/plain", json()));
    if (!data.empty() && !data.contains("text/plain")) {
        text = "<" + data.begin().key() + ">";
    }
    return text.empty() || text.ends_with('\n') ? text : text + "\n";
}

} // namespace

void console::put(int fd, std::string_view text) {
    try {
        os::write_all(fd, text);
    } catch (const std::system_error&) {
        m_is_broken = true;
    }
}

void console::write(bool is_error, std::string_view text) {
    const int fd = is_error ? m_err : m_out;
    const char* no_colour = std::getenv("NO_COLOR");
    const bool on_terminal = os::terminal_width(fd) > 0;
    if (text.empty()) {
        return;
    }
    erase_live();
    const bool coloured = on_terminal && (no_colour == nullptr || *no_colour == '\0');
    put(fd, coloured ? std::string(text) : without_colour(text));
    m_mid_line = on_terminal ? !text.ends_with('\n') : m_mid_line;
    draw_live();
}

void console::publish(cell_id /*cell*/, const std::string& type, json content) {
    if (type == "stream") {
        write(content.value("name", "") == "stderr", text_in(content["text"]));
    } else if (type == "error") {
        for (const auto& line : content["traceback"]) {
            write(true, text_in(line) + "\n");
        }
    } else if (content.contains("data") && content["metadata"].contains(live_mark)) {
        erase_live();
        const bool is_over = content["metadata"][live_mark] == "over";
        m_live[content["transient"].dump()] = is_over ? "" : plain_form(content["data"]);
        draw_live();
    } else if (content.contains("data")) {
        write(false, plain_form(content["data"]));
    }
}

void console::clear() {
    erase_live();
    m_live.clear();
}

void console::erase_live() {
    if (const auto lines = std::exchange(m_lines_drawn, 0)) {
        put(m_err, fmt::format("\x1b[{}F\x1b[J", lines));
    }
}

void console::draw_live() {
    constexpr std::size_t most_lines = 20;
    if (m_live.empty() || m_mid_line || os::terminal_width(m_err) == 0) {
        return;
    }
    std::string text;
    for (const auto& [id, display] : m_live) {
        for (const auto& line : split_lines(display)) {
            if (!line.empty() && m_lines_drawn < most_lines) {
                text += without_colour(line) + "\n";
                ++m_lines_drawn;
            }
        }
    }
    if (!text.empty()) {
        put(m_err, "\x1b[?7l" + text + "\x1b[?7h"); // Long lines must not wrap.
    }
}

} // namespace xspawn::relay
