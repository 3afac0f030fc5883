// A sink for a front end that must publish from a thread of its own choosing. Thread-safe.
#pragma once

#include "os/packet.hpp"
#include "relay/sink.hpp"

#include <mutex>

namespace xspawn::relay {

class queue_sink : public sink {
public:
    struct message {
        cell_id cell;
        std::string type;
        json content;
    };

    void publish(cell_id cell, const std::string& type, json content) override;
    void continue_cell(cell_id earlier, cell_id later) override;

    // Readable while messages wait.
    int bell() const { return m_bell.near.get(); }
    std::vector<message> take();

private:
    os::socket_ends m_bell = os::make_stream_sockets();
    std::mutex m_mutex;
    std::vector<message> m_messages;
    std::map<cell_id, cell_id> m_origins;
};

} // namespace xspawn::relay
