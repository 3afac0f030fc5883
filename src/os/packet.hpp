// Messages between related processes, over socket pairs that have no name and so no strangers.
// A packet of any size is sent and received in one system call. Many processes can therefore share
// an end without a lock, and one that is killed leaves no half message behind.
#pragma once

#include "os/descriptor.hpp"

namespace xspawn::os {

struct socket_ends {
    descriptor near;
    descriptor far;
};

struct packet {
    std::string data;
    std::vector<descriptor> fds;
};

enum class transfer { done, interrupted, closed };

constexpr std::size_t most_fds_in_packet = 200;

socket_ends make_packet_sockets();
socket_ends make_stream_sockets();

// Blocks while the socket is full.
transfer send_packet(int socket, std::string_view data, std::span<const int> fds = {},
                     std::string_view header = {});
// Blocks while the socket is empty. The system writes the sender's header straight into `header`:
// if that is shared memory, others can tell who took the packet even if the taker dies at once.
transfer receive_packet(int socket, packet& into, std::span<char> header = {});

// The same, carrying on after signals. False if the other end has gone.
bool deliver(int socket, std::string_view data, std::span<const int> fds = {});
bool collect(int socket, packet& into);

// Ends both directions, for every process that holds either end.
void shut_down(int socket);
// Writes to a stream socket if it has room, and otherwise drops the data.
void send_if_room(int socket, std::string_view data);

} // namespace xspawn::os
