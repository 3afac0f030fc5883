#include "os/packet.hpp"

#include "os/posix/parts.hpp"

#include <array>

namespace xspawn::os {

namespace {

// The rest of a longer packet travels as a memory file. The first part still fills the socket, so
// only a few such files are in flight at a time.
constexpr std::size_t inline_limit = std::size_t{64} * 1024;

socket_ends make_sockets(int type) {
    std::array<int, 2> fds{};
    checked(::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, fds.data()), "cannot make a socket pair");
    return {descriptor(fds[0]), descriptor(fds[1])};
}

} // namespace

socket_ends make_packet_sockets(bool /*is_for_tasks*/) {
    return make_sockets(SOCK_SEQPACKET);
}

socket_ends make_stream_sockets() {
    return make_sockets(SOCK_STREAM);
}

transfer send_packet(int socket, std::string_view data, std::span<const int> fds,
                     std::string_view header) {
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
    return send_parts(socket, parts, passed) >= 0 ? transfer::done
                                                  : outcome_of_error("cannot send");
}

transfer receive_packet(int socket, packet& into, std::span<char> header) {
    thread_local std::vector<char> block(inline_limit);
    char has_rest = 0;
    std::array parts{part(header.data(), header.size()), part(&has_rest, 1),
                     part(block.data(), block.size())};
    const auto count = receive_parts(socket, parts, into.fds, MSG_CMSG_CLOEXEC);
    if (count < 0) {
        return outcome_of_error("cannot receive");
    }
    if (static_cast<std::size_t>(count) <= header.size()) {
        return transfer::closed;
    }
    into.data.assign(block.data(), static_cast<std::size_t>(count) - header.size() - 1);
    if (has_rest != 0) {
        append_file(take_last(into.fds).get(), into.data);
    }
    return transfer::done;
}

} // namespace xspawn::os
