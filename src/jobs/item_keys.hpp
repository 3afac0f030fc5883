// The keys of a map's items, in the order of the items.
#pragma once

#include "jobs/item_log.hpp"

#include <unordered_map>

namespace xspawn::jobs {

// Equal items, such as the trials of a simulation, each have a result of their own. A key therefore
// also covers how many equal items have come before.
class item_keys {
public:
    // `identity` is equal for two items only if they are equal.
    void add(std::string_view identity);

    std::vector<item_key> by_index;

private:
    // Returns the slot that has this key, or else the free one where it belongs.
    std::uint32_t& slot_of(const item_key& key);
    void grow();

    // A hash table with open addressing, since a node for each item would cost more than a tiny
    // item does. A slot has an index plus 1, or 0 if it is free.
    std::vector<std::uint32_t> m_slots;
    std::unordered_map<item_key, std::int64_t, item_key::hash> m_repeats;
};

} // namespace xspawn::jobs
