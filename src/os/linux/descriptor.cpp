#include "os/descriptor.hpp"

#include "os/posix/parts.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

namespace xspawn::os {

pipe_ends make_pipe() {
    std::array<int, 2> fds{};
    checked(::pipe2(fds.data(), O_CLOEXEC), "cannot make a pipe");
    return {descriptor(fds[0]), descriptor(fds[1])};
}

descriptor open_socket(int domain, int type) {
    return descriptor(checked(::socket(domain, type | SOCK_CLOEXEC, 0), "cannot make a socket"));
}

descriptor make_memory_file(std::size_t size) {
    // The system call itself: conda builds against a C library that has no wrapper for it.
    constexpr unsigned close_on_exec = 1;
    descriptor file(checked(::syscall(SYS_memfd_create, "xspawn", close_on_exec),
                            "cannot make a file in memory"));
    checked(::ftruncate(file.get(), static_cast<off_t>(size)), "cannot size a file in memory");
    return file;
}

std::optional<std::size_t> bytes_unread(int fd) {
    return bytes_waiting(fd);
}

} // namespace xspawn::os
