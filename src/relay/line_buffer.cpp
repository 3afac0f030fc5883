#include "relay/line_buffer.hpp"

namespace xspawn::relay {
namespace {

std::string_view last_state(std::string_view line) {
    line = line.substr(0, line.find_last_not_of('\r') + 1);
    return line.substr(line.rfind('\r') + 1);
}

std::size_t whole_characters(std::string_view text) {
    for (std::size_t back = 1; back <= 3 && back <= text.size(); ++back) {
        const auto byte = static_cast<unsigned char>(text[text.size() - back]);
        if ((byte & 0xC0U) != 0x80U) {
            const std::size_t length = 1U + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0);
            return length > back ? text.size() - back : text.size();
        }
    }
    return text.size();
}

} // namespace

std::string line_buffer::add(std::string_view bytes) {
    std::string lines;
    if (const auto end = bytes.rfind('\n'); end != bytes.npos) {
        lines = std::move(m_rest.append(bytes.substr(0, end + 1)));
        m_rest.clear();
        bytes.remove_prefix(end + 1);
    }
    m_rest += bytes;
    if (is_redrawn()) {
        const auto state = last_state(m_rest);
        const auto start = static_cast<std::size_t>(state.data() - m_rest.data());
        m_rest.erase(0, start > 0 ? start - 1 : 0);
    }
    if (!m_overwrite || lines.find('\r') == lines.npos) {
        return lines;
    }
    std::string result;
    for (std::string_view rest = lines; !rest.empty();) {
        const auto end = rest.find('\n');
        result.append(last_state(rest.substr(0, end))).push_back('\n');
        rest.remove_prefix(end + 1);
    }
    return result;
}

std::string line_buffer::take_rest(bool all) {
    const auto size = all ? m_rest.size() : whole_characters(m_rest);
    const std::string taken = m_rest.substr(0, size);
    m_rest.erase(0, size);
    return m_overwrite ? std::string(last_state(taken)) : taken;
}

std::string line_buffer::appearance() const {
    const auto state = last_state(m_rest);
    return std::string(state.substr(0, whole_characters(state)));
}

} // namespace xspawn::relay
