// While one exists, ZeroMQ sockets that this thread makes can queue many messages.
//
// At the default of 1,000, a loop of display() calls overflows IOPub, which then drops messages,
// the idle status among them. xeus-zmq 4.0 offers neither an option nor its sockets, so the kernel
// stands in front of zmq_socket.
#pragma once

namespace xspawn::kernel {

class deep_queues {
public:
    deep_queues();
    deep_queues(const deep_queues&) = delete;
    deep_queues& operator=(const deep_queues&) = delete;
    ~deep_queues();
};

} // namespace xspawn::kernel
