#include "os/posix/parts.hpp"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace xspawn::os {

namespace {

// With those that carry a packet's rest and its receipt.
constexpr std::size_t most_fds = most_fds_in_packet + 2;
using control_block = std::array<char, sizeof(cmsghdr) + ((most_fds + 2) * sizeof(int))>;

msghdr message_of(std::span<iovec> parts) {
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = static_cast<decltype(message.msg_iovlen)>(parts.size());
    return message;
}

[[noreturn]] void lack_descriptors(const char* what) {
    throw std::system_error(EMFILE, std::generic_category(), what);
}

} // namespace

iovec part(const char* data, std::size_t size) {
    return {const_cast<char*>(data), size};
}

ssize_t send_parts(int socket, std::span<iovec> parts, std::span<const int> fds) {
    if (fds.size() > most_fds) {
        lack_descriptors("too many descriptors to send");
    }
    auto message = message_of(parts);
    alignas(cmsghdr) control_block control{};
    if (!fds.empty()) {
        message.msg_control = control.data();
        message.msg_controllen = CMSG_SPACE(fds.size_bytes());
        auto* entry = reinterpret_cast<cmsghdr*>(control.data());
        entry->cmsg_level = SOL_SOCKET;
        entry->cmsg_type = SCM_RIGHTS;
        entry->cmsg_len = CMSG_LEN(fds.size_bytes());
        std::memcpy(CMSG_DATA(entry), fds.data(), fds.size_bytes());
    }
    return ::sendmsg(socket, &message, MSG_NOSIGNAL);
}

ssize_t receive_parts(int socket, std::span<iovec> parts, std::vector<descriptor>& fds, int flags) {
    auto message = message_of(parts);
    alignas(cmsghdr) control_block control{};
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    const auto count = ::recvmsg(socket, &message, flags);
    if (count < 0) {
        return count;
    }
    fds.clear();
    if (const cmsghdr* entry = CMSG_FIRSTHDR(&message)) {
        std::vector<int> numbers((entry->cmsg_len - CMSG_LEN(0)) / sizeof(int));
        std::memcpy(numbers.data(), CMSG_DATA(entry), numbers.size() * sizeof(int));
        for (const int fd : numbers) {
            fds.emplace_back(fd);
        }
    }
    if ((message.msg_flags & MSG_CTRUNC) != 0) {
        lack_descriptors("cannot receive descriptors");
    }
    return count;
}

descriptor take_last(std::vector<descriptor>& fds) {
    if (fds.empty()) {
        lack_descriptors("cannot receive descriptors");
    }
    auto last = std::move(fds.back());
    fds.pop_back();
    return last;
}

transfer outcome_of_error(const char* what) {
    if (errno == EINTR) {
        return transfer::interrupted;
    }
    if (errno != EPIPE && errno != ECONNRESET && errno != ENOTCONN) {
        checked(-1, what);
    }
    return transfer::closed;
}

void append_file(int fd, std::string& data) {
    struct stat status{};
    checked(::fstat(fd, &status), "cannot read a long message");
    const auto start = data.size();
    data.resize(start + static_cast<std::size_t>(status.st_size));
    for (auto at = start; at < data.size();) {
        const auto count = ::pread(fd, &data[at], data.size() - at, static_cast<off_t>(at - start));
        checked(count > 0 ? 0 : -1, "cannot read a long message");
        at += static_cast<std::size_t>(count);
    }
}

void shut_down(int socket) {
    ::shutdown(socket, SHUT_RDWR);
}

void drop_waiting(int /*socket*/, std::size_t /*header_size*/) {}

void send_if_room(int socket, std::string_view data) {
    // macOS ignores MSG_DONTWAIT when it sends, and would wait for room.
    pollfd state{.fd = socket, .events = POLLOUT, .revents = 0};
    if (::poll(&state, 1, 0) > 0 && (state.revents & POLLOUT) != 0) {
        ::send(socket, data.data(), data.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    }
}

} // namespace xspawn::os
