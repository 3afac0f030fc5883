// A file that is appended to, and that keeps in memory what a full disk has no room for.
#pragma once

#include "os/descriptor.hpp"

namespace xspawn::jobs {

class patient_file {
public:
    explicit patient_file(std::filesystem::path path);

    void append(std::string_view bytes);
    // Tries again to write what is held. Returns whether the file is then whole.
    bool catch_up();
    // Frees the descriptor. The file is opened again when it is needed.
    void close() { m_file.close(); }

    std::size_t size() const { return m_written + m_held.size(); }
    std::size_t size_held() const { return m_held.size(); }
    // All of it, from the disk and from memory.
    std::string content() const;

private:
    // Returns how many bytes found room.
    std::size_t write(std::string_view bytes);

    std::filesystem::path m_path;
    os::descriptor m_file;
    std::size_t m_written = 0;
    std::string m_held;
};

} // namespace xspawn::jobs
