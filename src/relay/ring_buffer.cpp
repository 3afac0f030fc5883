#include "relay/ring_buffer.hpp"

#include <algorithm>

namespace xspawn::relay {

bool ring_buffer::put(std::string_view bytes) {
    const std::size_t written = m_written;
    if (!m_polled || bytes.size() > m_bytes.size() - (written - m_taken)) {
        return false;
    }
    const auto at = written % m_bytes.size();
    const auto before_end = bytes.copy(m_bytes.data() + at, m_bytes.size() - at);
    bytes.copy(m_bytes.data(), bytes.size(), before_end);
    m_written = written + bytes.size();
    return true;
}

void ring_buffer::take(std::string& into) {
    const std::size_t written = m_written;
    // Bounded, since a worker with a stray pointer can write anything here.
    const auto size = std::min(written - m_taken, m_bytes.size());
    const auto at = m_taken % m_bytes.size();
    const auto before_end = std::min(size, m_bytes.size() - at);
    into.append(m_bytes.data() + at, before_end).append(m_bytes.data(), size - before_end);
    m_taken = written;
}

} // namespace xspawn::relay
