#include "relay/pipe_writer.hpp"

#include "os/process.hpp"

namespace xspawn::relay {

pipe_writer::pipe_writer(std::string marker, int ring_file)
    : m_marker(std::move(marker)), m_out(os::duplicate(1)), m_err(os::duplicate(2)),
      m_out_identity(os::identity_of(1)), m_err_identity(os::identity_of(2)) {
    if (ring_file >= 0 && os::bytes_unread(1)) {
        m_ring_memory.emplace(ring_file, os::mapping::sharing::shared);
    }
}

void pipe_writer::send(int fd, frame_kind kind, std::string_view payload) {
    const auto writer = static_cast<std::uint32_t>(os::own_thread_id());
    for (const auto& frame : encode_frames(m_marker, kind, writer, payload)) {
        os::write_all(fd, frame);
    }
    m_clear_at = {};
}

void pipe_writer::send_event(std::string_view json_text) {
    send(m_out.get(), frame_kind::event, json_text);
}

void pipe_writer::switch_cell(workers::cell_id cell) {
    send(m_out.get(), frame_kind::cell, std::to_string(cell));
    send(m_err.get(), frame_kind::cell, std::to_string(cell));
}

bool pipe_writer::is_pipe_clear() {
    // To write to descriptor 1 or to redirect it takes a system call. If there has been no time
    // for one since the pipe was last clear, it still is.
    const auto now = clock::now();
    if (now - std::exchange(m_clear_at, now) < m_quickest_call) {
        return true;
    }
    const bool empty = os::bytes_unread(1) == 0U;
    m_quickest_call = std::min(m_quickest_call, clock::now() - now);
    const bool clear = empty && os::identity_of(1) == m_out_identity;
    m_clear_at = clear ? clock::now() : clock::time_point();
    return clear;
}

void pipe_writer::write_output(std::string_view bytes) {
    auto* ring =
        m_ring_memory ? reinterpret_cast<ring_buffer*>(m_ring_memory->bytes().data()) : nullptr;
    if (ring == nullptr || !ring->is_polled() || !is_pipe_clear() || !ring->put(bytes)) {
        m_clear_at = {};
        os::write_all(1, bytes);
    } else if (!ring->is_polled()) {
        send(m_out.get(), frame_kind::error_text, ""); // The reader has just looked away.
    }
}

void pipe_writer::write_error(std::string_view bytes) {
    // The relay takes the first pipe first, so a frame would overtake what waits in the second.
    if (os::identity_of(2) == m_err_identity && os::bytes_unread(2).value_or(0) == 0) {
        send(m_out.get(), frame_kind::error_text, bytes);
    } else {
        os::write_all(2, bytes);
    }
}

} // namespace xspawn::relay
