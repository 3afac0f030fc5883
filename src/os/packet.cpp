#include "os/packet.hpp"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace xspawn::os {
namespace {

// The rest of a longer packet travels as a memory file. The first part still fills the socket, so
// only a few such files are in flight at a time.
constexpr std::size_t inline_limit = std::size_t{64} * 1024;
constexpr std::size_t control_size = CMSG_SPACE((most_fds_in_packet + 1) * sizeof(int));

socket_ends make_sockets(int type) {
    std::array<int, 2> fds{};
    checked(::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, fds.data()), "cannot make a socket pair");
    return {descriptor(fds[0]), descriptor(fds[1])};
}

transfer outcome_of_error(const char* what) {
    if (errno == EINTR) {
        return transfer::interrupted;
    }
    if (errno != EPIPE && errno != ECONNRESET) {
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

iovec part(const char* data, std::size_t size) {
    return {const_cast<char*>(data), size};
}

} // namespace

socket_ends make_packet_sockets() {
    return make_sockets(SOCK_SEQPACKET);
}

socket_ends make_stream_sockets() {
    return make_sockets(SOCK_STREAM);
}

transfer send_packet(int socket, std::string_view data, std::span<const int> fds,
                     std::string_view header) {
    if (fds.size() > most_fds_in_packet) {
        throw std::system_error(EMFILE, std::generic_category(), "too many descriptors to send");
    }
    std::vector<int> passed(fds.begin(), fds.end());
    descriptor rest;
    if (data.size() > inline_limit) {
        rest = make_memory_file();
        write_all(rest.get(), data.substr(inline_limit));
        passed.push_back(rest.get());
        data = data.substr(0, inline_limit);
    }
    const char has_rest = rest ? 1 : 0;
    std::array parts{part(header.data(), header.size()), part(&has_rest, 1),
                     part(data.data(), data.size())};
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    alignas(cmsghdr) std::array<char, control_size> control{};
    if (!passed.empty()) {
        const auto size = passed.size() * sizeof(int);
        message.msg_control = control.data();
        message.msg_controllen = CMSG_SPACE(size);
        auto* entry = reinterpret_cast<cmsghdr*>(control.data());
        entry->cmsg_level = SOL_SOCKET;
        entry->cmsg_type = SCM_RIGHTS;
        entry->cmsg_len = CMSG_LEN(size);
        std::memcpy(CMSG_DATA(entry), passed.data(), size);
    }
    return ::sendmsg(socket, &message, MSG_NOSIGNAL) >= 0 ? transfer::done
                                                          : outcome_of_error("cannot send");
}

transfer receive_packet(int socket, packet& into, std::span<char> header) {
    thread_local std::vector<char> block(inline_limit);
    char has_rest = 0;
    std::array parts{part(header.data(), header.size()), part(&has_rest, 1),
                     part(block.data(), block.size())};
    alignas(cmsghdr) std::array<char, control_size> control{};
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    const auto count = ::recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    if (count < 0) {
        return outcome_of_error("cannot receive");
    }
    into.fds.clear();
    if (const cmsghdr* entry = CMSG_FIRSTHDR(&message)) {
        std::vector<int> fds((entry->cmsg_len - CMSG_LEN(0)) / sizeof(int));
        std::memcpy(fds.data(), CMSG_DATA(entry), fds.size() * sizeof(int));
        for (const int fd : fds) {
            into.fds.emplace_back(fd);
        }
    }
    if (static_cast<std::size_t>(count) <= header.size()) {
        return transfer::closed;
    }
    if ((message.msg_flags & MSG_CTRUNC) != 0 || (has_rest != 0 && into.fds.empty())) {
        throw std::system_error(EMFILE, std::generic_category(), "cannot receive descriptors");
    }
    into.data.assign(block.data(), static_cast<std::size_t>(count) - header.size() - 1);
    if (has_rest != 0) {
        append_file(into.fds.back().get(), into.data);
        into.fds.pop_back();
    }
    return transfer::done;
}

bool deliver(int socket, std::string_view data, std::span<const int> fds) {
    auto result = transfer::interrupted;
    while (result == transfer::interrupted) {
        result = send_packet(socket, data, fds);
    }
    return result == transfer::done;
}

bool collect(int socket, packet& into) {
    auto result = transfer::interrupted;
    while (result == transfer::interrupted) {
        result = receive_packet(socket, into);
    }
    return result == transfer::done;
}

void shut_down(int socket) {
    ::shutdown(socket, SHUT_RDWR);
}

void send_if_room(int socket, std::string_view data) {
    ::send(socket, data.data(), data.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

} // namespace xspawn::os
