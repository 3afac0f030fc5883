// A set of objects' addresses, for searches that meet millions of them.
#pragma once

#include <bitset>
#include <cstdint>
#include <unordered_map>

namespace xspawn::python {

// A bit for each address. Neighbours in a container are mostly neighbours in memory.
class address_set {
public:
    bool insert(const void* pointer) {
        const auto address = number_of(pointer);
        if (address / block_size != m_last_number) {
            m_last_number = address / block_size;
            m_last = &m_blocks[m_last_number];
        }
        const bool was_there = (*m_last)[address % block_size];
        (*m_last)[address % block_size] = true;
        return !was_there;
    }

    bool contains(const void* pointer) const {
        const auto address = number_of(pointer);
        const auto block = m_blocks.find(address / block_size);
        return block != m_blocks.end() && block->second[address % block_size];
    }

private:
    static std::uintptr_t number_of(const void* pointer) {
        return reinterpret_cast<std::uintptr_t>(pointer) / alignof(void*) / 2;
    }

    static constexpr std::size_t block_size = 1 << 14;
    std::unordered_map<std::uintptr_t, std::bitset<block_size>> m_blocks;
    std::uintptr_t m_last_number = ~std::uintptr_t{0};
    std::bitset<block_size>* m_last = nullptr;
};

} // namespace xspawn::python
