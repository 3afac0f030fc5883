// Frames: records that travel inside a worker's output pipe, so that they keep their place among
// the raw bytes and survive a crash as those do.
//
//   \0 MARKER(16)  KIND(1)  MORE(1)  LENGTH(2)  WRITER(4)  PAYLOAD
//
// The session's random marker keeps any output from being taken for a frame. A frame fits one
// atomic pipe write; a longer record is cut into frames with MORE set, which WRITER keeps apart
// from those of other threads and processes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace xspawn::relay {

enum class frame_kind : char {
    text = 't',       // Never framed: the raw bytes between frames.
    error_text = 'e', // Python's sys.stderr, sent this way to keep its order with sys.stdout.
    cell = 'c',       // What follows belongs to this cell.
    event = 'j',      // JSON.
};

std::vector<std::string> encode_frames(std::string_view marker, frame_kind kind,
                                       std::uint32_t writer, std::string_view payload);

class frame_decoder {
public:
    using handler = std::function<void(frame_kind, std::string_view)>;

    explicit frame_decoder(std::string_view marker);
    // Takes any bytes, cut anywhere.
    void feed(std::string_view bytes, const handler& handle);
    // At the end of the stream: gives up what was held back as the possible start of a frame.
    void finish(const handler& handle);

private:
    void take(frame_kind kind, bool more, std::uint32_t writer, std::string_view payload,
              const handler& handle);

    std::string m_magic;
    std::string m_held;
    std::map<std::uint32_t, std::string> m_unfinished;
    std::size_t m_unfinished_bytes = 0;
};

} // namespace xspawn::relay
