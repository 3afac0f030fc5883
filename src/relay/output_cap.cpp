#include "relay/output_cap.hpp"

#include "base/style.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace xspawn::relay {
namespace {

constexpr std::size_t tail_size = std::size_t{16} * 1024;
constexpr std::size_t longest_log = std::size_t{1} << 30U;

// Jupyter's rate limit counts the text as JSON.
std::size_t cost_of(char byte) {
    const auto value = static_cast<unsigned char>(byte);
    if (byte == '\n' || byte == '\t' || byte == '"' || byte == '\\') {
        return 2;
    }
    if (value >= 0x80) {
        return 3; // If it is invalid, it becomes a replacement character.
    }
    return value < 0x20 ? 6 : 1;
}

} // namespace

output_cap::output_cap(std::size_t cap, std::filesystem::path log)
    : m_room(cap), m_log_path(std::move(log)) {}

void output_cap::log(std::string_view text) {
    if (!m_log_is_whole) {
        return;
    }
    if (!m_log.is_open()) {
        m_log.open(m_log_path, std::ios::app | std::ios::binary);
    }
    m_log << text << std::flush;
    m_logged += text.size();
    m_log_is_whole = m_log.good() && m_logged < longest_log;
}

std::string_view output_cap::pass(std::string_view text) {
    log(text);
    std::size_t shown = 0;
    while (!m_shut && shown < text.size()) {
        const auto cost = cost_of(text[shown]);
        m_shut = cost > m_room;
        if (!m_shut) {
            m_room -= cost;
            ++shown;
        } else if (const auto end = text.rfind('\n', shown); shown - end < tail_size) {
            shown = end == text.npos ? 0 : end + 1;
        }
    }
    const auto rest = text.substr(shown);
    m_held_back += rest.size();
    m_tail += rest.substr(rest.size() - std::min(rest.size(), 2 * tail_size));
    if (m_tail.size() > tail_size) {
        const auto cut = m_tail.size() - tail_size;
        const auto line = m_tail.find('\n', cut);
        m_tail.erase(0, line < m_tail.size() - 1 ? line + 1 : cut);
    }
    return text.substr(0, shown);
}

std::string output_cap::take_tail() {
    if (m_held_back == 0) {
        return {};
    }
    const auto note =
        fmt::format("[xspawn: {} of worker output left out here. {} is in {} (see %xspawn log).]\n",
                    byte_size(m_held_back - m_tail.size()),
                    m_log_is_whole ? "The full log" : "The log, as far as there was room for it,",
                    m_log_path.string());
    m_held_back = 0;
    return note + std::exchange(m_tail, {});
}

std::string output_cap::latest_line() const {
    constexpr std::size_t longest = 200;
    const auto text = std::string_view(m_tail).substr(0, m_tail.find_last_not_of('\n') + 1);
    return std::string(text.substr(text.rfind('\n') + 1, longest));
}

} // namespace xspawn::relay
