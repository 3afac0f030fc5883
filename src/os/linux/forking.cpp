#include "os/forking.hpp"

#include "os/linux/page_map.hpp"
#include "os/linux/proc.hpp"
#include "os/process.hpp"
#include "os/survey.hpp"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <set>

namespace xspawn::os {
namespace {

using kind = open_descriptor::kind;

struct socket_address {
    std::string host; // For a Unix socket, its path. An end of a socket pair has none.
    int port = 0;
};

std::optional<socket_address> address_of(int fd, int (*ask)(int, sockaddr*, socklen_t*)) {
    sockaddr_storage stored{};
    socklen_t size = sizeof stored;
    if (ask(fd, reinterpret_cast<sockaddr*>(&stored), &size) != 0) {
        return std::nullopt;
    }
    std::array<char, INET6_ADDRSTRLEN> text{};
    if (stored.ss_family == AF_INET) {
        const auto& address = reinterpret_cast<const sockaddr_in&>(stored);
        ::inet_ntop(AF_INET, &address.sin_addr, text.data(), text.size());
        return socket_address{text.data(), ntohs(address.sin_port)};
    }
    if (stored.ss_family == AF_INET6) {
        const auto& address = reinterpret_cast<const sockaddr_in6&>(stored);
        ::inet_ntop(AF_INET6, &address.sin6_addr, text.data(), text.size());
        return socket_address{text.data(), ntohs(address.sin6_port)};
    }
    if (stored.ss_family != AF_UNIX || size <= offsetof(sockaddr_un, sun_path)) {
        return std::nullopt;
    }
    const auto& address = reinterpret_cast<const sockaddr_un&>(stored);
    std::string path(address.sun_path, size - offsetof(sockaddr_un, sun_path));
    path.erase(path.find_last_not_of('\0') + 1);
    return socket_address{path};
}

int socket_option(int fd, int name) {
    int value = 0;
    socklen_t size = sizeof value;
    ::getsockopt(fd, SOL_SOCKET, name, &value, &size);
    return value;
}

bool is_closed_by_peer(int fd) {
    pollfd state{.fd = fd, .events = POLLRDHUP, .revents = 0};
    return ::poll(&state, 1, 0) > 0;
}

// A socket that a listener of this process has accepted belongs to that server's thread, which a
// fork does not have. Jupyter's own connections are of that sort.
void add_connections(const std::vector<int>& sockets, std::vector<open_descriptor>& found) {
    std::set<int> listening_ports;
    for (const int fd : sockets) {
        if (socket_option(fd, SO_ACCEPTCONN) != 0) {
            listening_ports.insert(address_of(fd, ::getsockname).value_or(socket_address{}).port);
        }
    }
    for (const int fd : sockets) {
        const auto peer = address_of(fd, ::getpeername);
        if (!peer || is_closed_by_peer(fd)) {
            continue;
        }
        const auto own = address_of(fd, ::getsockname).value_or(socket_address{});
        if (peer->port == 0) {
            found.push_back({fd, kind::connection, peer->host});
        } else if (!listening_ports.contains(own.port)) {
            found.push_back({fd, kind::connection, peer->host + ":" + std::to_string(peer->port)});
        }
    }
}

bool is_driver(int fd, const struct stat& status) {
    constexpr unsigned memory_devices = 1; // null, zero, random and urandom.
    return major(status.st_rdev) != memory_devices && ::isatty(fd) == 0;
}

bool is_database(int fd) {
    // Through the same descriptor, because closing another would release the process's locks.
    constexpr std::string_view sqlite_header = "SQLite format 3";
    std::array<char, sqlite_header.size()> start{};
    if (::pread(fd, start.data(), start.size(), 0) > 0 &&
        std::string_view(start.data(), start.size()) == sqlite_header) {
        return true;
    }
    // A fork does not inherit a POSIX lock, and would be a second holder of an exclusive one.
    const auto lock = after(read_file("/proc/self/fdinfo/" + std::to_string(fd)), "\nlock:");
    return lock && (lock->find("POSIX") != lock->npos || lock->find("WRITE") != lock->npos);
}

std::optional<open_descriptor> describe_file(int fd, const struct stat& status) {
    const int flags = ::fcntl(fd, F_GETFL);
    const bool is_writable = (flags & O_ACCMODE) != O_RDONLY;
    const bool is_readable = (flags & O_ACCMODE) != O_WRONLY;
    const bool has_name = status.st_nlink > 0;
    const auto offset = ::lseek(fd, 0, SEEK_CUR);
    auto name = file_behind(own_pid(), fd);
    // Shared memory has no name either, but nobody moves its offset.
    const bool is_in_memory = name.starts_with("/dev/shm/") || name.starts_with("/memfd:");
    if (is_writable && is_in_memory && !has_name && offset == 0 && status.st_size > 0) {
        return std::nullopt;
    }
    auto sort = kind::written_file;
    if (has_name && is_database(fd)) {
        sort = kind::database;
    } else if (is_readable && (!is_writable || (flags & O_APPEND) != 0)) {
        sort = kind::read_file;
    } else if (is_readable && has_name && status.st_size == 0) {
        sort = kind::empty_file;
    }
    return open_descriptor{fd, sort, std::move(name), offset, is_writable};
}

// A page that has only been read is the system's zero page, which looks as if a fork shared it.
bool is_all_zero(std::string_view page) {
    return page.find_first_not_of('\0') == page.npos;
}

} // namespace

std::optional<thread_facts> facts_of_thread(int thread) {
    const auto text = read_file("/proc/self/task/" + std::to_string(thread) + "/stat");
    const auto name_end = text.rfind(')');
    if (name_end == std::string::npos) {
        return std::nullopt;
    }
    // The state is field 3 of proc(5), and the two times are fields 14 and 15.
    const auto fields = fields_of(text);
    if (fields.size() < 13 || fields[0] == "Z" || fields[0] == "X") {
        return std::nullopt;
    }
    const auto ticks = static_cast<double>(number(fields[11]) + number(fields[12]));
    return thread_facts{text.substr(0, name_end).substr(text.find('(') + 1), fields[0] == "S",
                        ticks / static_cast<double>(::sysconf(_SC_CLK_TCK))};
}

std::vector<open_descriptor> survey_descriptors() {
    std::vector<open_descriptor> found;
    std::vector<int> sockets;
    for (const int fd : numbers_in("/proc/self/fd")) {
        struct stat status{};
        if (fd <= STDERR_FILENO || ::fstat(fd, &status) != 0) {
            continue;
        }
        if (S_ISSOCK(status.st_mode) && socket_option(fd, SO_TYPE) == SOCK_STREAM) {
            sockets.push_back(fd);
        } else if (S_ISCHR(status.st_mode) && is_driver(fd, status)) {
            found.push_back({fd, kind::device, file_behind(own_pid(), fd)});
        } else if (auto file = S_ISREG(status.st_mode) ? describe_file(fd, status) : std::nullopt) {
            found.push_back(std::move(*file));
        }
    }
    add_connections(sockets, found);
    return found;
}

void unshare_offset(int fd, std::int64_t offset) {
    const auto path = "/proc/self/fd/" + std::to_string(fd);
    // These flags told how to find or make the file, and would now refuse its link.
    const int flags = ::fcntl(fd, F_GETFL) & ~(O_NOFOLLOW | O_TMPFILE);
    const descriptor again(::open(path.c_str(), flags | O_CLOEXEC));
    if (again.get() >= 0 && ::lseek(again.get(), offset, SEEK_SET) == offset) {
        ::dup3(again.get(), fd, (::fcntl(fd, F_GETFD) & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0);
    }
}

std::uint64_t count_forks() {
    static std::atomic<std::uint64_t> count = 0;
    [[maybe_unused]] static const int registered =
        ::pthread_atfork([] { ++count; }, nullptr, nullptr);
    return count;
}

std::vector<span> parts_not_shared(std::string_view memory) {
    const auto page = page_map::page_size();
    const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
    const auto lead = address % page;
    const auto entries = page_map().read(address, (lead + memory.size() + page - 1) / page);
    if (entries.empty()) {
        return {{0, memory.size()}};
    }
    std::vector<span> parts;
    for (std::size_t index = 0; index < entries.size(); ++index) {
        const auto start = std::max(index * page, lead) - lead;
        const auto bytes = memory.substr(start, ((index + 1) * page) - lead - start);
        const auto& entry = entries[index];
        const bool is_shared = entry.is_present() && !entry.is_of_a_file() && !entry.is_exclusive();
        if (is_shared && !is_all_zero(bytes)) {
            continue;
        }
        if (parts.empty() || parts.back().offset + parts.back().size != start) {
            parts.push_back({start, 0});
        }
        parts.back().size += bytes.size();
    }
    return parts;
}

} // namespace xspawn::os
