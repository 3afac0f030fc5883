#include "jobs/patient_file.hpp"

#include "os/files.hpp"

#include <algorithm>

namespace xspawn::jobs {

patient_file::patient_file(std::filesystem::path path) : m_path(std::move(path)) {
    std::error_code missing;
    const auto size = std::filesystem::file_size(m_path, missing);
    m_written = missing ? 0 : size;
}

std::size_t patient_file::write(std::string_view bytes) {
    const auto before = m_written;
    try {
        if (!m_file) {
            m_file = os::open_to_append(m_path);
        }
        os::write_all(m_file.get(), bytes);
        m_written += bytes.size();
    } catch (const std::system_error&) {
        std::error_code missing;
        const auto size = std::filesystem::file_size(m_path, missing);
        m_written = missing ? before : std::clamp<std::size_t>(size, before, before + bytes.size());
    }
    return m_written - before;
}

void patient_file::append(std::string_view bytes) {
    m_held += bytes.substr(catch_up() ? write(bytes) : 0);
}

bool patient_file::catch_up() {
    if (!m_held.empty()) {
        m_held.erase(0, write(m_held));
        if (m_held.empty()) {
            m_held.shrink_to_fit();
        }
    }
    return m_held.empty();
}

std::string patient_file::content() const {
    return os::read_file(m_path).substr(0, m_written) + m_held;
}

} // namespace xspawn::jobs
