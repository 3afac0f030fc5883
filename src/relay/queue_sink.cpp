#include "relay/queue_sink.hpp"

namespace xspawn::relay {

void queue_sink::publish(cell_id cell, const std::string& type, json content) {
    const std::scoped_lock lock(m_mutex);
    if (m_messages.empty()) {
        os::send_if_room(m_bell.far.get(), "!");
    }
    m_messages.push_back(
        {m_origins.contains(cell) ? m_origins[cell] : cell, type, std::move(content)});
}

void queue_sink::continue_cell(cell_id earlier, cell_id later) {
    const std::scoped_lock lock(m_mutex);
    const auto origin = m_origins.contains(earlier) ? m_origins[earlier] : earlier;
    m_origins[later] = origin;
}

std::vector<queue_sink::message> queue_sink::take() {
    const std::scoped_lock lock(m_mutex);
    if (!m_messages.empty()) {
        std::string rung;
        os::read_available(bell(), rung);
    }
    return std::exchange(m_messages, {});
}

} // namespace xspawn::relay
