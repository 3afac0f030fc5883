// The one way onto the IOPub socket, for xeus and the relay's thread alike; it is the relay's sink.
// It also remembers which request each cell's output belongs to. Thread-safe.
#pragma once

#include "iopub_socket.hpp"
#include "relay/sink.hpp"

#include <map>
#include <mutex>

namespace xspawn::kernel {

class publisher final : public relay::sink {
public:
    // Until it is connected, and afterwards, output is dropped.
    void connect(iopub_socket& socket, const json& first_header);
    void disconnect();

    // `header` is JSON text, which is small enough to keep for every cell and widget message.
    // A batch runner drops what comes for an earlier cell, so that goes to its latest.
    void set_parent(relay::cell_id cell, std::string header, bool is_batch);
    json make_header(const std::string& type) const;
    void send(const std::string& type, const message_parts& parts);
    void send(const json& parent, const std::string& type, const json& content);

    void publish(relay::cell_id cell, const std::string& type, json content) override;
    void continue_cell(relay::cell_id earlier, relay::cell_id later) override;
    void forget_cells(relay::cell_id first, const std::set<relay::cell_id>& in_use) override;

private:
    std::string parent_of(relay::cell_id cell);

    std::mutex m_mutex;
    iopub_socket* m_socket = nullptr;
    std::string m_user;
    std::string m_session;
    std::map<relay::cell_id, std::string> m_parents; // Empty for a batch runner's cell.
    std::string m_batch_parent;
};

} // namespace xspawn::kernel
