// Reading /proc/self/pagemap, which has an entry for each page of this process.
#pragma once

#include "os/descriptor.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <vector>

namespace xspawn::os {

class page_map {
public:
    struct entry {
        std::uint64_t bits = 0;

        bool is_present() const { return has_bit(63); }
        bool is_of_a_file() const { return has_bit(61); }
        // Whether no other process has this page.
        bool is_exclusive() const { return has_bit(56); }
        bool has_bit(unsigned number) const { return ((bits >> number) & 1U) != 0; }
    };

    static std::size_t page_size() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

    // The entries of `count` pages from the one with `address` on, or none if the system has none.
    std::vector<entry> read(std::uintptr_t address, std::size_t count) const {
        std::vector<entry> entries(count);
        const auto wanted = count * sizeof(entry);
        const auto first = static_cast<off_t>(address / page_size() * sizeof(entry));
        if (::pread(m_file.get(), entries.data(), wanted, first) != static_cast<ssize_t>(wanted)) {
            entries.clear();
        }
        return entries;
    }

private:
    descriptor m_file{::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)};
};

} // namespace xspawn::os
