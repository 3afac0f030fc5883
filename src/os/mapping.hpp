// A file mapped into memory. It holds no descriptor, and stays valid if the file is removed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <utility>

namespace xspawn::os {

class mapping {
public:
    enum class sharing { shared, copy_on_write };

    mapping(int fd, sharing mode);
    // Copy-on-write.
    explicit mapping(const std::filesystem::path& path);
    mapping(mapping&& other) noexcept : m_bytes(std::exchange(other.m_bytes, {})) {}
    mapping(const mapping&) = delete;
    mapping& operator=(const mapping&) = delete;
    ~mapping();

    std::span<char> bytes() const { return m_bytes; }

private:
    std::span<char> m_bytes;
};

// Whether the page with this address is part of the process's memory.
bool is_mapped(std::uintptr_t address);

// Whether malloc's heap has a block in use at this address. It is false where that cannot be told.
bool is_heap_block(std::uintptr_t address);

// Whether a number is the address of a word in this process's heap or in one of its mappings.
inline bool is_address(long long number) {
    constexpr long long lowest_mapping = 1LL << 46;
    if (number >= lowest_mapping) {
        return number % sizeof(void*) == 0 && is_mapped(number);
    }
    // Lower numbers are nearly all data. But a program that is not position-independent, such as
    // Debian's Python, has its heap among them. A round number is taken for a size even there.
    const bool is_round = number % 1000 == 0 || number % 4096 == 0;
    return number > 0 && !is_round && is_heap_block(number);
}

} // namespace xspawn::os
