#include "os/descriptor.hpp"

#include "os/posix/parts.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>

namespace xspawn::os {

void descriptor::close() {
    if (m_fd >= 0) {
        ::close(release());
    }
}

descriptor not_inherited(int fd) {
    ::fcntl(fd, F_SETFD, FD_CLOEXEC);
    return descriptor(fd);
}

descriptor duplicate(int fd) {
    // Clear of the numbers that a child's first descriptors are given.
    constexpr int lowest = 4;
    return descriptor(checked(::fcntl(fd, F_DUPFD_CLOEXEC, lowest), "cannot copy a descriptor"));
}

descriptor open_null() {
    return descriptor(checked(::open("/dev/null", O_RDWR | O_CLOEXEC), "cannot open /dev/null"));
}

void redirect(int fd, int target) {
    checked(::dup2(fd, target), "cannot redirect a stream");
}

std::uint64_t identity_of(int fd) {
    struct stat status{};
    return ::fstat(fd, &status) == 0
               ? status.st_ino ^ (static_cast<std::uint64_t>(status.st_dev) << 40U)
               : 0;
}

std::size_t bytes_waiting(int fd) {
    int count = 0;
    return ::ioctl(fd, FIONREAD, &count) == 0 ? static_cast<std::size_t>(count) : 0;
}

void buffer_c_lines() {
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
}

void write_all(int fd, std::string_view data) {
    while (!data.empty()) {
        const auto count = ::write(fd, data.data(), data.size());
        if (count >= 0) {
            data.remove_prefix(static_cast<std::size_t>(count));
        } else if (errno == EAGAIN) {
            // Some programs leave a stream that they share with us non-blocking.
            pollfd entry{fd, POLLOUT, 0};
            ::poll(&entry, 1, -1);
        } else if (errno != EINTR) {
            checked(count, "cannot write");
        }
    }
}

bool read_available(int fd, std::string& into) {
    if (!wait_readable(fd, std::chrono::milliseconds(0))) {
        return true;
    }
    const auto start = into.size();
    // With room for what arrives meanwhile: a busy writer's pipe would otherwise never be empty.
    constexpr std::size_t slack = 4096;
    into.resize(start + bytes_waiting(fd) + slack);
    const auto count = ::read(fd, into.data() + start, into.size() - start);
    into.resize(start + static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    return count > 0 || (count < 0 && (errno == EINTR || errno == EAGAIN));
}

std::string read_file(const std::filesystem::path& path) {
    const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    std::string text;
    std::array<char, 8192> block{};
    ssize_t count = 0;
    while (file && (count = ::read(file.get(), block.data(), block.size())) > 0) {
        text.append(block.data(), static_cast<std::size_t>(count));
    }
    return text;
}

void write_file(const std::filesystem::path& path, std::string_view data) {
    const descriptor file(
        checked(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666),
                "cannot write " + path.string()));
    try {
        write_all(file.get(), data);
    } catch (const std::system_error& error) {
        ::unlink(path.c_str());
        throw std::system_error(error.code(), "cannot write " + path.string());
    }
}

std::vector<int> wait_readable(std::span<const int> fds, std::chrono::milliseconds timeout) {
    std::vector<pollfd> entries;
    entries.reserve(fds.size());
    for (const int fd : fds) {
        entries.push_back({fd, POLLIN, 0});
    }
    std::vector<int> ready;
    if (::poll(entries.data(), entries.size(), static_cast<int>(timeout.count())) > 0) {
        for (const auto& entry : entries) {
            if (entry.revents != 0) {
                ready.push_back(entry.fd);
            }
        }
    }
    return ready;
}

bool wait_readable(int fd, std::chrono::milliseconds timeout) {
    pollfd entry{fd, POLLIN, 0};
    return ::poll(&entry, 1, static_cast<int>(timeout.count())) > 0;
}

} // namespace xspawn::os
