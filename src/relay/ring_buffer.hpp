// A ring in shared memory that carries a busy writer's stdout past its pipe, without system calls.
// Unlike a buffer in the process, it is still there after a crash.
//
// The ring's bytes always come before the pipe's: the writer adds to it only when the pipe is
// empty, and the reader empties it before it passes on what it found in the pipe. Nothing wakes the
// reader for it, so it is used only while the reader says that it is looking.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <string_view>

namespace xspawn::relay {

class ring_buffer {
public:
    // For the one writer. False if the bytes must take the pipe.
    bool put(std::string_view bytes);
    bool is_polled() const { return m_polled; }

    // For the one reader.
    void set_polled(bool on) { m_polled = on; }
    void take(std::string& into);

private:
    std::atomic<bool> m_polled;
    std::atomic<std::size_t> m_written;
    std::atomic<std::size_t> m_taken;
    std::array<char, std::size_t{256} * 1024> m_bytes;
};

} // namespace xspawn::relay
