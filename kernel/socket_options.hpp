// While one exists, the ZeroMQ sockets that this thread makes get the options that the kernel
// needs. xeus-zmq 4.0 offers neither such options nor its sockets, so the kernel interposes
// zmq_socket.
//
// - Every socket can queue many messages. At the default of 1,000, a loop of display() calls
//   overflows IOPub, which then drops messages, the idle status among them.
// - If there is a secret key, the five sockets that front ends connect to are CurveZMQ servers.
#pragma once

#include <string>

namespace xspawn::kernel {

class socket_options {
public:
    // The key is in Z85, or empty for no encryption. Throws if ZeroMQ cannot encrypt with it.
    explicit socket_options(std::string curve_secret_key);
    socket_options(const socket_options&) = delete;
    socket_options& operator=(const socket_options&) = delete;
    ~socket_options();

    // False if an option was refused.
    bool apply(void* socket, int type) const;

private:
    std::string m_secret_key;
};

} // namespace xspawn::kernel
