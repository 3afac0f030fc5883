// A small file that a map's owner and the worker of one chunk of items both map into memory.
//
// The worker puts each result there as its item ends, without a system call, so neither a crash in
// a later item nor a kill of both processes loses it. The file is an item log (see item_log.hpp)
// with two counters at its end. They tell which item is running, and let the owner take back those
// that have not begun.
#pragma once

#include "jobs/item_log.hpp"
#include "os/mapping.hpp"

#include <atomic>

namespace xspawn::jobs {

class tray {
public:
    // The file's blocks are all written now, so that a full disk cannot crash the worker later.
    static void make_file(const std::filesystem::path& path);
    // The descriptor is open for reading and writing, and stays the caller's.
    explicit tray(int file);

    // For the owner, while no worker has the tray.
    void clear();
    // For the owner: no further item of the chunk will begin. Returns how many have begun.
    std::int64_t close();
    std::int64_t begun() const;
    // The whole records from that offset on.
    std::string_view records(std::size_t offset) const;

    // For the worker, before each item. False if the owner has closed the tray.
    bool begin_item();
    // False if there is no room.
    bool add(const item_record& record);

private:
    struct counters {
        std::atomic<std::int64_t> begun; // With `closed_bit`, once the owner has set that.
        std::atomic<std::size_t> used;
    };
    static constexpr std::int64_t closed_bit = std::int64_t{1} << 62U;

    os::mapping m_memory;
    std::span<char> m_space;
    counters* m_counters = nullptr;
};

} // namespace xspawn::jobs
