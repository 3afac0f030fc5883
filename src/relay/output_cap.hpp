// Keeps what workers write in one cell under a cap: the head passes, the tail is kept for the end,
// and a log file has it all.
#pragma once

#include <filesystem>
#include <fstream>

namespace xspawn::relay {

class output_cap {
public:
    output_cap(std::size_t cap, std::filesystem::path log);

    // Returns the part of `text` that may be shown now.
    std::string_view pass(std::string_view text);
    bool is_shut() const { return m_shut; }
    // A note on what was held back since the last call, and the end of that. Empty if nothing was.
    std::string take_tail();
    std::string latest_line() const;
    // Lets go of the log's descriptor until it is next needed.
    void rest() { m_log.close(); }

private:
    void log(std::string_view text);

    std::size_t m_room;
    std::filesystem::path m_log_path;
    std::ofstream m_log;
    std::size_t m_logged = 0;
    bool m_log_is_whole = true;
    bool m_shut = false;
    std::size_t m_held_back = 0;
    std::string m_tail;
};

} // namespace xspawn::relay
