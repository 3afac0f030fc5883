// What a fork would inherit from this process, and what it has left untouched since one.
// Only Linux answers. The other systems report nothing, and count all memory as written.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace xspawn::os {

struct thread_facts {
    std::string name;
    bool is_waiting = false;
    double cpu_seconds = 0;
};
// Empty if that thread of this process has ended.
std::optional<thread_facts> facts_of_thread(int thread);

struct open_descriptor {
    enum class kind : std::uint8_t {
        device,       // A character device other than a terminal, /dev/null and their like.
        connection,   // A live stream socket that this process has connected to a server.
        database,     // An SQLite file, or a file with a lock that two processes cannot both hold.
        empty_file,   // A named one that is open for reading and writing, as a new database is.
        read_file,    // A regular file in which this process has an offset, but cannot overwrite.
        written_file, // Any other regular file, but for shared memory.
    };
    int fd = -1;
    kind sort = kind::device;
    std::string name; // A path, or the server's address as HOST:PORT.
    std::int64_t offset = 0;
    bool is_writable = false;
};
// Descriptors of any other sort, such as pipes, are left out: they are meant to be shared.
std::vector<open_descriptor> survey_descriptors();

// Opens the file behind `fd` again under the same number, so that its offset is this process's own.
// The descriptor stays as it is if the file cannot be opened.
void unshare_offset(int fd, std::int64_t offset);

// How often this process has forked since the first call.
std::uint64_t count_forks();

struct span {
    std::size_t offset = 0;
    std::size_t size = 0;
};
// The parts of `memory` that may differ from what the latest fork of this process was given. All
// the other pages are still shared with a fork, so nobody has written to them.
std::vector<span> parts_not_shared(std::string_view memory);

} // namespace xspawn::os
