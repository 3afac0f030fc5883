// A map from objects' addresses to records, which lies in one block of memory.
//
// std::unordered_map scatters its nodes over the heap, and writes to each when it grows. In a fork
// that copies tens of megabytes.
#pragma once

#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

namespace xspawn::python {

// It uses open addressing. An address is never removed, but its record may be set to null.
template <typename Record>
class address_map {
public:
    // Returns null for an address without a record.
    Record* find(const void* address) const { return m_slots[position_of(address)].record; }

    // The reference is valid until the next call.
    Record*& operator[](const void* address) {
        if (4 * m_used >= 3 * m_slots.size()) {
            grow();
        }
        slot& found = m_slots[position_of(address)];
        if (found.address == nullptr) {
            found.address = address;
            ++m_used;
        }
        return found.record;
    }

    void forget(const void* address) { m_slots[position_of(address)].record = nullptr; }

private:
    struct slot {
        const void* address = nullptr;
        Record* record = nullptr;
    };

    // Returns the slot that has the address, or else the empty one where it would go.
    std::size_t position_of(const void* address) const {
        constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15;
        const std::size_t mask = m_slots.size() - 1;
        const std::uint64_t hash = reinterpret_cast<std::uintptr_t>(address) * golden_ratio;
        std::size_t position = hash >> std::countl_zero(mask);
        while (m_slots[position].address != address && m_slots[position].address != nullptr) {
            position = (position + 1) & mask;
        }
        return position;
    }

    void grow() {
        const auto earlier = std::exchange(m_slots, std::vector<slot>(2 * m_slots.size()));
        for (const slot& each : earlier) {
            if (each.address != nullptr) {
                m_slots[position_of(each.address)] = each;
            }
        }
    }

    std::vector<slot> m_slots = std::vector<slot>(1024); // The size is a power of two.
    std::size_t m_used = 0;
};

} // namespace xspawn::python
