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

// One that `is_for_tasks` blocks its sender early, however large the packets are.
socket_ends make_packet_sockets(bool is_for_tasks = false);
socket_ends make_stream_sockets();

// Blocks while the socket is full.
transfer send_packet(int socket, std::string_view data, std::span<const int> fds = {},
                     std::string_view header = {});
// Blocks while the socket is empty. The system writes the sender's header straight into `header`:
// if that is shared memory, others can tell who took the packet even if the taker dies at once.
// On Windows it is copied there a few instructions later.
transfer receive_packet(int socket, packet& into, std::span<char> header = {});

// The same, carrying on after signals. False if the other end has gone.
bool deliver(int socket, std::string_view data, std::span<const int> fds = {});
bool collect(int socket, packet& into);

// Of a near end: ends both directions, for every process that holds either end. What has not been
// received may be lost.
void shut_down(int socket);
// Before that, for an end at which large packets may wait: Windows would keep their files.
void drop_waiting(int socket, std::size_t header_size);
// Writes to a stream socket if it has room, and otherwise drops the data.
void send_if_room(int socket, std::string_view data);

} // namespace xspawn::os
