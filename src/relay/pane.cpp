#include "relay/pane.hpp"

#include "base/digest.hpp"

namespace xspawn::relay {

void pane::clear(bool waits) {
    m_used = 0;
    m_waits = waits;
}

bool pane::has_room() const {
    constexpr std::size_t most_places = 32;
    return m_used < most_places;
}

pane::output pane::place(json content) {
    const bool is_new = m_used == m_places.size();
    if (is_new) {
        m_places.push_back(random_id());
    }
    content["transient"] = {{"display_id", m_places[m_used++]}};
    m_filled = std::max(m_filled, m_used);
    return {is_new ? "display_data" : "update_display_data", std::move(content)};
}

std::vector<pane::output> pane::tidy() {
    std::vector<output> messages;
    while (m_filled > m_used && !(m_waits && m_used == 0)) {
        messages.emplace_back("update_display_data",
                              json{{"data", {{"text/plain", ""}}},
                                   {"metadata", json::object()},
                                   {"transient", {{"display_id", m_places[--m_filled]}}}});
    }
    return messages;
}

} // namespace xspawn::relay
