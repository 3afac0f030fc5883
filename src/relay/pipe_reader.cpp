#include "relay/pipe_reader.hpp"

#include "relay/messages.hpp"

#include <cstdlib>

namespace xspawn::relay {
namespace {

constexpr std::array streams{stream::out, stream::err};
constexpr std::chrono::milliseconds poll_time(10);
constexpr std::size_t longest_line = std::size_t{4} << 20U;

} // namespace

pipe_reader::pipe_reader(speaker who, cell_id cell, const std::string& marker, os::descriptor out,
                         os::descriptor err, listener to)
    : m_who(std::move(who)), m_to(std::move(to)),
      m_pipes{pipe{std::move(out), frame_decoder(marker), cell},
              pipe{std::move(err), frame_decoder(marker), cell}},
      m_lines{lines{line_buffer(m_who.id != 0), cell, {}},
              lines{line_buffer(m_who.id != 0), cell, {}}} {}

void pipe_reader::add_fds(std::vector<int>& fds) const {
    for (const auto& each : m_pipes) {
        if (each.fd) {
            fds.push_back(each.fd.get());
        }
    }
}

void pipe_reader::add_ring(int file) {
    m_ring_memory.emplace(file, os::mapping::sharing::shared);
}

std::string pipe_reader::take_ring(bool pipe_had_bytes) {
    std::string bytes;
    if (m_ring_memory) {
        auto& ring = *reinterpret_cast<ring_buffer*>(m_ring_memory->bytes().data());
        const auto now = std::chrono::steady_clock::now();
        m_polling = pipe_had_bytes || now - m_heard_at < poll_time;
        ring.set_polled(m_polling);
        ring.take(bytes);
        m_heard_at = pipe_had_bytes || !bytes.empty() ? now : m_heard_at;
    }
    return bytes;
}

std::size_t pipe_reader::read() {
    // What is looked at first is handled last: whatever preceded its bytes is then in hand.
    std::array<std::string, 2> bytes;
    std::array<bool, 2> open{};
    const auto& [out, err] = m_pipes;
    open[1] = err.fd && os::read_available(err.fd.get(), bytes[1]);
    const bool readable = out.fd && os::wait_readable(out.fd.get(), {});
    const auto quick = take_ring(readable);
    open[0] = out.fd && (!readable || os::read_available(out.fd.get(), bytes[0]));
    const std::size_t count = quick.size() + bytes[0].size() + bytes[1].size();
    if (count > 0 && m_to.before_handling) {
        m_to.before_handling();
    }
    if (!quick.empty()) {
        take_text(stream::out, out.cell, quick);
    }
    for (const auto from : streams) {
        const auto index = static_cast<std::size_t>(from);
        const auto handle = [&](frame_kind kind, std::string_view data) { take(from, kind, data); };
        auto& each = m_pipes.at(index);
        each.decoder.feed(bytes.at(index), handle);
        if (each.fd && !open.at(index)) {
            each.decoder.finish(handle);
            each.fd.close();
        }
    }
    if (is_closed()) {
        release_everything();
    }
    return count;
}

void pipe_reader::take(stream from, frame_kind kind, std::string_view payload) {
    auto& cell = m_pipes.at(static_cast<std::size_t>(from)).cell;
    if (kind == frame_kind::text || kind == frame_kind::error_text) {
        take_text(kind == frame_kind::text ? from : stream::err, cell, payload);
    } else if (kind == frame_kind::cell) {
        cell = std::strtoll(std::string(payload).c_str(), nullptr, 10);
    } else if (const auto event = json::parse(payload, nullptr, false); event.is_object()) {
        // An answer to a probe is not its own.
        m_output_count += event::position.matches(event) ? 0U : 1U;
        m_to.on_event(cell, event);
    }
}

void pipe_reader::take_text(stream where, cell_id cell, std::string_view bytes) {
    auto& each = m_lines.at(static_cast<std::size_t>(where));
    if (cell != each.cell) {
        release(where, true);
        each.cell = cell;
    }
    ++m_output_count;
    const bool was_empty = each.buffer.waiting() == 0;
    const auto whole = each.buffer.add(bytes);
    if (was_empty || !whole.empty()) {
        each.unfinished_since = std::chrono::steady_clock::now();
    }
    m_to.transcript_of(cell).write(m_who, where, whole);
    m_to.on_text(cell, where, whole);
    // The kernel's own text has nobody to be torn by, and keeps its order with the other stream.
    if (m_who.id == 0 || each.buffer.waiting() > longest_line) {
        release(where, false);
    }
    draw(where);
}

void pipe_reader::draw(stream where) {
    auto& each = m_lines.at(static_cast<std::size_t>(where));
    const bool is_bar = each.buffer.is_redrawn();
    if (std::exchange(each.drawn_as_bar, is_bar) || is_bar) {
        m_to.transcript_of(each.cell).draw_bar(m_who, where == stream::out ? "out" : "err",
                                               is_bar ? each.buffer.appearance() : "");
    }
}

void pipe_reader::release(stream where, bool all) {
    auto& each = m_lines.at(static_cast<std::size_t>(where));
    if (each.buffer.waiting() > 0) {
        m_to.transcript_of(each.cell).write(m_who, where, each.buffer.take_rest(all));
        draw(where);
    }
}

void pipe_reader::release_unfinished(std::chrono::steady_clock::time_point time) {
    for (const auto where : streams) {
        const auto& each = m_lines.at(static_cast<std::size_t>(where));
        if (each.unfinished_since < time && !each.drawn_as_bar) {
            release(where, false);
        }
    }
}

void pipe_reader::release_everything() {
    for (const auto where : streams) {
        release(where, true);
    }
}

void pipe_reader::switch_cell(cell_id cell) {
    for (auto& each : m_pipes) {
        each.cell = cell;
    }
}

bool pipe_reader::has_unfinished() const {
    return m_lines[0].buffer.waiting() + m_lines[1].buffer.waiting() > 0;
}

} // namespace xspawn::relay
