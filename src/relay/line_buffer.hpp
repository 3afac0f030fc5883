// Gathers one stream's bytes into whole lines.
#pragma once

#include <string>
#include <string_view>

namespace xspawn::relay {

class line_buffer {
public:
    // With `overwrite`, a carriage return starts its line again, as on a terminal, and only the
    // line's last state is given out.
    explicit line_buffer(bool overwrite) : m_overwrite(overwrite) {}

    // Returns the lines that `bytes` completes.
    std::string add(std::string_view bytes);
    // Takes the unfinished line. Unless `all`, a character that is cut short stays behind.
    std::string take_rest(bool all);

    std::size_t waiting() const { return m_rest.size(); }
    // Whether the unfinished line is being redrawn, like a progress bar, and how it looks now.
    bool is_redrawn() const { return m_overwrite && m_rest.find('\r') != m_rest.npos; }
    std::string appearance() const;

private:
    bool m_overwrite;
    std::string m_rest;
};

} // namespace xspawn::relay
