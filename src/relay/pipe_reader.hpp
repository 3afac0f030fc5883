// The reading end of one process's output pipes: bytes in, lines and events out.
#pragma once

#include "os/descriptor.hpp"
#include "relay/frames.hpp"
#include "relay/line_buffer.hpp"
#include "relay/ring_buffer.hpp"
#include "relay/transcript.hpp"

namespace xspawn::relay {

class pipe_reader {
public:
    struct listener {
        std::function<transcript&(cell_id)> transcript_of;
        std::function<void(cell_id, const json&)> on_event;
        std::function<void(cell_id, stream, std::string_view)> on_text;
        // If set, it is called when bytes have been taken, and before they are handled.
        std::function<void()> before_handling = nullptr;
    };

    pipe_reader(speaker who, cell_id cell, const std::string& marker, os::descriptor out,
                os::descriptor err, listener to);

    void add_ring(int file);
    // Whether it must be read soon even if its pipes are quiet.
    bool is_polling() const { return m_polling; }
    void add_fds(std::vector<int>& fds) const;
    // Takes what is in the pipes now, and returns how much that was.
    std::size_t read();
    // Passes on the lines that have stood unfinished since before `time`.
    void release_unfinished(std::chrono::steady_clock::time_point time);
    void release_everything();
    void switch_cell(cell_id cell);

    bool is_closed() const { return !m_pipes[0].fd && !m_pipes[1].fd; }
    bool has_unfinished() const;
    const speaker& who() const { return m_who; }
    cell_id cell() const { return m_pipes[0].cell; }
    // Grows with each piece of text and each display.
    std::size_t output_count() const { return m_output_count; }

private:
    struct pipe {
        os::descriptor fd;
        frame_decoder decoder;
        cell_id cell;
    };
    struct lines {
        line_buffer buffer;
        cell_id cell = 0;
        std::chrono::steady_clock::time_point unfinished_since;
        bool drawn_as_bar = false;
    };

    void take(stream from, frame_kind kind, std::string_view payload);
    void take_text(stream where, cell_id cell, std::string_view bytes);
    void release(stream where, bool all);
    void draw(stream where);
    std::string take_ring(bool pipe_had_bytes);

    speaker m_who;
    listener m_to;
    std::array<pipe, 2> m_pipes;
    std::array<lines, 2> m_lines;
    std::optional<os::mapping> m_ring_memory;
    bool m_polling = false;
    std::size_t m_output_count = 0;
    std::chrono::steady_clock::time_point m_heard_at;
};

} // namespace xspawn::relay
