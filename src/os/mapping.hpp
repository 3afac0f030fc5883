// A file mapped into memory. It holds no descriptor, and stays valid if the file is removed.
#pragma once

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

} // namespace xspawn::os
