// The writing end of a process's two output pipes. Callers take turns: the GIL sees to that.
// It keeps its own descriptors, so records still reach the relay if the user redirects 1 or 2.
#pragma once

#include "os/descriptor.hpp"
#include "relay/frames.hpp"
#include "relay/ring_buffer.hpp"
#include "workers/status_page.hpp"

namespace xspawn::relay {

class pipe_writer {
public:
    // Descriptors 1 and 2 must be the pipes. `ring_file` is the relay's ring buffer, or -1.
    pipe_writer(std::string marker, int ring_file);

    void send_event(std::string_view json_text);
    void switch_cell(workers::cell_id cell);
    // As good as writing to descriptor 1, and quicker.
    void write_output(std::string_view bytes);
    // Writes to descriptor 2, or, where that keeps the order with descriptor 1, in a frame.
    void write_error(std::string_view bytes);
    // For the child of a fork, which must not share its parent's ring buffer.
    void drop_ring() { m_ring_memory.reset(); }

private:
    using clock = std::chrono::steady_clock;

    void send(int fd, frame_kind kind, std::string_view payload);
    bool is_pipe_clear();

    std::string m_marker;
    os::descriptor m_out;
    os::descriptor m_err;
    std::uint64_t m_out_identity;
    std::uint64_t m_err_identity;
    std::optional<os::mapping> m_ring_memory;
    clock::time_point m_clear_at;
    clock::duration m_quickest_call = std::chrono::microseconds(1);
};

} // namespace xspawn::relay
