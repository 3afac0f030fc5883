#include "relay/outlet.hpp"

#include "os/process.hpp"

namespace xspawn::relay {

outlet::outlet(std::string token)
    : m_token(std::move(token)), m_out(os::duplicate(1)), m_err(os::duplicate(2)) {}

void outlet::send(int fd, frame_kind kind, std::string_view payload) const {
    const auto writer = static_cast<std::uint32_t>(os::own_thread_id());
    for (const auto& frame : encode_frames(m_token, kind, writer, payload)) {
        os::write_all(fd, frame);
    }
}

void outlet::send_event(std::string_view json_text) const {
    send(m_out.get(), frame_kind::event, json_text);
}

void outlet::switch_cell(supervise::cell_id cell) const {
    send(m_out.get(), frame_kind::cell, std::to_string(cell));
    send(m_err.get(), frame_kind::cell, std::to_string(cell));
}

void outlet::write_error(std::string_view bytes) const {
    // The relay reads the first pipe first, so a frame would overtake what waits in the second.
    if (os::same_file(2, m_err.get()) && os::bytes_waiting(2) == 0) {
        send(m_out.get(), frame_kind::error_text, bytes);
    } else {
        os::write_all(2, bytes);
    }
}

} // namespace xspawn::relay
