#include "relay/frames.hpp"

#include "os/platform.hpp"

#include <cstring>
#include <utility>

namespace xspawn::relay {
namespace {

struct header {
    frame_kind kind;
    char more;
    std::uint16_t length;
    std::uint32_t writer;
};

constexpr std::size_t token_size = 16;
constexpr std::size_t overhead = 1 + token_size + sizeof(header);
constexpr std::size_t most_unfinished = std::size_t{512} << 20U;

std::string magic_for(std::string_view marker) {
    std::string magic = '\0' + std::string(marker);
    magic.resize(1 + token_size, '.');
    return magic;
}

} // namespace

std::vector<std::string> encode_frames(std::string_view marker, frame_kind kind,
                                       std::uint32_t writer, std::string_view payload) {
    std::vector<std::string> frames;
    while (frames.empty() || !payload.empty()) {
        const auto piece = payload.substr(0, os::this_platform.atomic_write - overhead);
        payload.remove_prefix(piece.size());
        const header head{kind, static_cast<char>(!payload.empty()),
                          static_cast<std::uint16_t>(piece.size()), writer};
        frames.push_back(magic_for(marker));
        frames.back().append(reinterpret_cast<const char*>(&head), sizeof head).append(piece);
    }
    return frames;
}

frame_decoder::frame_decoder(std::string_view marker) : m_magic(magic_for(marker)) {}

void frame_decoder::feed(std::string_view bytes, const handler& handle) {
    std::string joined;
    if (!m_held.empty()) {
        joined = std::exchange(m_held, {}).append(bytes);
        bytes = joined;
    }
    const auto pass_text = [&](std::size_t size) {
        if (size > 0) {
            handle(frame_kind::text, bytes.substr(0, size));
        }
        bytes.remove_prefix(size);
    };
    for (auto at = bytes.find('\0'); at != bytes.npos; at = bytes.find('\0', at)) {
        if (!m_magic.starts_with(bytes.substr(at, m_magic.size()))) {
            ++at;
            continue;
        }
        pass_text(std::exchange(at, 0));
        header head{frame_kind::text, 0, 0, 0};
        if (bytes.size() >= overhead) {
            std::memcpy(&head, bytes.data() + m_magic.size(), sizeof head);
        }
        if (bytes.size() < overhead + head.length) {
            m_held = bytes;
            return;
        }
        take(head.kind, head.more != 0, head.writer, bytes.substr(overhead, head.length), handle);
        bytes.remove_prefix(overhead + head.length);
    }
    pass_text(bytes.size());
}

void frame_decoder::take(frame_kind kind, bool more, std::uint32_t writer, std::string_view payload,
                         const handler& handle) {
    if (m_unfinished_bytes > most_unfinished) {
        m_unfinished.clear();
        m_unfinished_bytes = 0;
    }
    if (more) {
        m_unfinished[writer] += payload;
        m_unfinished_bytes += payload.size();
    } else if (auto start = m_unfinished.extract(writer)) {
        m_unfinished_bytes -= start.mapped().size();
        handle(kind, start.mapped().append(payload));
    } else {
        handle(kind, payload);
    }
}

void frame_decoder::finish(const handler& handle) {
    if (const auto held = std::exchange(m_held, {});
        !held.empty() && held.size() < m_magic.size()) {
        handle(frame_kind::text, held);
    }
}

} // namespace xspawn::relay
