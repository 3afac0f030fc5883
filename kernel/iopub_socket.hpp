// Signs messages that are JSON text already, and passes them to xeus-zmq's IOPub thread. xeus's own
// way takes only parsed JSON, which sorts keys and makes floats of integers beyond 64 bits.
// One thread at a time may use it.
#pragma once

#include <xeus/xeus_context.hpp>
#include <xeus/xkernel_configuration.hpp>
#include <xeus/xmessage.hpp>
#include <zmq.hpp>

namespace xspawn::kernel {

// All but the buffers are JSON text, in valid UTF-8.
struct message_parts {
    std::string parent;
    std::string metadata = "{}";
    std::string content;
    xeus::buffer_sequence buffers;
};

class iopub_socket {
public:
    iopub_socket(xeus::xcontext& context, const xeus::xconfiguration& config);

    void send(const std::string& topic, const std::string& header, const message_parts& parts);

private:
    std::string sign(const std::string& header, const message_parts& parts) const;

    zmq::socket_t m_socket;
    std::string m_digest; // Its name, or empty if messages are not signed.
    std::string m_key;
};

} // namespace xspawn::kernel
