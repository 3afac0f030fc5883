#include "jobs/item_keys.hpp"

#include <algorithm>

namespace xspawn::jobs {

std::uint32_t& item_keys::slot_of(const item_key& key) {
    const auto mask = m_slots.size() - 1;
    auto at = key.low & mask;
    while (m_slots[at] != 0 && by_index[m_slots[at] - 1] != key) {
        at = (at + 1) & mask;
    }
    return m_slots[at];
}

void item_keys::grow() {
    constexpr std::size_t fewest_slots = 1024;
    m_slots.assign(std::max(4 * m_slots.size(), fewest_slots), 0);
    for (std::uint32_t count = 0; const auto& key : by_index) {
        slot_of(key) = ++count;
    }
}

void item_keys::add(std::string_view identity) {
    if (2 * by_index.size() >= m_slots.size()) {
        grow();
    }
    const auto key = item_key::of(identity);
    if (auto& slot = slot_of(key); slot == 0) {
        by_index.push_back(key);
        slot = static_cast<std::uint32_t>(by_index.size());
    } else {
        const auto count = std::to_string(++m_repeats[key]);
        by_index.push_back(item_key::of(std::string(identity) + "#" + count));
    }
}

} // namespace xspawn::jobs
