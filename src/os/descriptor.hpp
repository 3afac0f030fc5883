// File descriptors: ownership, pipes and plain reads and writes.
// Every descriptor made here is close-on-exec. Failures throw std::system_error.
// On Windows they are the C runtime's, which Python shares. Text and paths are UTF-8 there.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace xspawn::os {

class descriptor {
public:
    descriptor() = default;
    explicit descriptor(int fd) : m_fd(fd) {}
    descriptor(descriptor&& other) noexcept : m_fd(other.release()) {}
    descriptor& operator=(descriptor&& other) noexcept;
    descriptor(const descriptor&) = delete;
    descriptor& operator=(const descriptor&) = delete;
    ~descriptor() { close(); }

    int get() const { return m_fd; }
    explicit operator bool() const { return m_fd >= 0; }
    int release() { return std::exchange(m_fd, -1); }
    void close();

private:
    int m_fd = -1;
};

struct pipe_ends {
    descriptor read;
    descriptor write;
};

// Returns `result`, or throws errno with `what` if it is negative.
int checked(long result, const std::string& what);

pipe_ends make_pipe();
descriptor duplicate(int fd);
descriptor open_null();
// A nameless file, which does not count against /dev/shm. On Linux it is in memory.
descriptor make_memory_file(std::size_t size = 0);
// Makes `target` (1 or 2, say) refer to what `fd` does. Children inherit it.
void redirect(int fd, int target);
// Equal for two descriptors of one file or pipe.
std::uint64_t identity_of(int fd);
// In a stream socket, or at the reading end of a pipe.
std::size_t bytes_waiting(int fd);
// The same, asked of a pipe's writing end; nothing where the system does not tell.
std::optional<std::size_t> bytes_unread(int fd);
// Makes the C library's stdout pass each line on.
void buffer_c_lines();

void write_all(int fd, std::string_view data);
// Appends what can be read at once. False at the end of the stream.
bool read_available(int fd, std::string& into);
// The whole file, or nothing if it cannot be read.
std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view data);

constexpr std::chrono::milliseconds forever{-1};
// The descriptors that are readable or closed. A signal ends the wait early.
std::vector<int> wait_readable(std::span<const int> fds, std::chrono::milliseconds timeout);
bool wait_readable(int fd, std::chrono::milliseconds timeout);

} // namespace xspawn::os
