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

// Whether a number is the address of a word in this process's heap or in one of its mappings.
inline bool is_address(long long number) {
    // The system is not asked about lower numbers, which are nearly all data.
    constexpr long long lowest = 1LL << 46;
    return number >= lowest && number % sizeof(void*) == 0 && is_mapped(number);
}

} // namespace xspawn::os
