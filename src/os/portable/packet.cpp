// Packets over stream sockets. Each is one record of a fixed, small size, which the system moves
// whole, so that many can still share an end. What does not fit travels as a file.

#include "os/packet.hpp"

#include "os/posix/parts.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <thread>

namespace xspawn::os {

namespace {

constexpr std::size_t record_size = 1024;

struct contents {
    std::uint16_t size;
    bool has_rest;
    bool has_receipt;
};

bool is_socket(int fd) {
    struct stat status{};
    return ::fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode);
}

// macOS takes a socket that only a message in flight refers to for garbage, and shuts it. So copies
// are kept until the receiver has closed the receipt, or the message has gone with its socket.
descriptor keep_until_received(std::span<const int> fds) {
    std::vector<descriptor> kept;
    for (const int fd : fds) {
        if (is_socket(fd)) {
            kept.push_back(duplicate(fd));
        }
    }
    if (kept.empty()) {
        return {};
    }
    auto receipt = make_pipe();
    const signals_blocked blocked;
    std::thread([kept = std::move(kept), end = std::move(receipt.read)] {
        wait_readable(end.get(), forever);
    }).detach();
    return std::move(receipt.write);
}

} // namespace

socket_ends make_stream_sockets() {
    std::array<int, 2> fds{};
    checked(::socketpair(AF_UNIX, SOCK_STREAM, 0, fds.data()), "cannot make a socket pair");
    return {not_inherited(fds[0]), not_inherited(fds[1])};
}

socket_ends make_packet_sockets(bool is_for_tasks) {
    auto ends = make_stream_sockets();
    const int room = (is_for_tasks ? 16 : 256) * static_cast<int>(record_size);
    // A sender waits for this much room, and so never writes a part of a record. Linux always does.
    const int least = 4 * record_size;
    for (const int fd : {ends.near.get(), ends.far.get()}) {
        ::setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
        ::setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &room, sizeof room);
        ::setsockopt(fd, SOL_SOCKET, SO_SNDLOWAT, &least, sizeof least);
    }
    return ends;
}

transfer send_packet(int socket, std::string_view data, std::span<const int> fds,
                     std::string_view header) {
    std::array<char, record_size> block{};
    const auto room = record_size - header.size() - sizeof(contents);
    std::vector<int> passed(fds.begin(), fds.end());
    descriptor rest;
    if (data.size() > room) {
        rest = make_memory_file();
        write_all(rest.get(), data.substr(room));
        passed.push_back(rest.get());
    }
    const auto receipt = keep_until_received(fds);
    if (receipt) {
        passed.push_back(receipt.get());
    }
    const contents has{static_cast<std::uint16_t>(data.copy(block.data(), room)),
                       static_cast<bool>(rest), static_cast<bool>(receipt)};
    std::array parts{part(header.data(), header.size()),
                     part(reinterpret_cast<const char*>(&has), sizeof has),
                     part(block.data(), room)};
    while (send_parts(socket, parts, passed) < 0) {
        // macOS does not always wait for room for descriptors.
        if (errno != EMSGSIZE && errno != ENOBUFS) {
            return outcome_of_error("cannot send");
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return transfer::done;
}

transfer receive_packet(int socket, packet& into, std::span<char> header) {
    std::array<char, record_size> block{};
    contents has{};
    std::array parts{part(header.data(), header.size()),
                     part(reinterpret_cast<const char*>(&has), sizeof has),
                     part(block.data(), record_size - header.size() - sizeof has)};
    const auto count = receive_parts(socket, parts, into.fds, MSG_WAITALL);
    if (count != record_size) {
        return count < 0 ? outcome_of_error("cannot receive") : transfer::closed;
    }
    for (auto& fd : into.fds) {
        fd = not_inherited(fd.release());
    }
    if (has.has_receipt) {
        take_last(into.fds);
    }
    into.data.assign(block.data(), has.size);
    if (has.has_rest) {
        append_file(take_last(into.fds).get(), into.data);
    }
    return transfer::done;
}

} // namespace xspawn::os
