// The writing end of a process's two output pipes. Thread-safe.
// It keeps its own descriptors, so records still reach the relay if the user redirects 1 or 2.
#pragma once

#include "os/descriptor.hpp"
#include "relay/frames.hpp"
#include "supervise/board.hpp"

namespace xspawn::relay {

class outlet {
public:
    // Descriptors 1 and 2 must be the pipes.
    explicit outlet(std::string token);

    void send_event(std::string_view json_text) const;
    void switch_cell(supervise::cell_id cell) const;
    // Writes to descriptor 2, or, where that keeps the order with descriptor 1, in a frame.
    void write_error(std::string_view bytes) const;

private:
    void send(int fd, frame_kind kind, std::string_view payload) const;

    std::string m_token;
    os::descriptor m_out;
    os::descriptor m_err;
};

} // namespace xspawn::relay
