// A sink for a terminal, a pipe or a log. Displays show as their plain text. Those that xspawn
// keeps redrawing, progress bars and the panel of ranks, stay below the text on a terminal and are
// left out elsewhere.
#pragma once

#include "relay/sink.hpp"

#include <map>

namespace xspawn::relay {

class console final : public sink {
public:
    explicit console(int out = 1, int err = 2) : m_out(out), m_err(err) {}
    console(const console&) = delete;
    console& operator=(const console&) = delete;
    ~console() override { clear(); }

    bool is_a_page() const override { return false; }
    void publish(cell_id cell, const std::string& type, json content) override;
    void continue_cell(cell_id /*earlier*/, cell_id /*later*/) override {}
    // Colours are dropped unless it goes to a terminal and NO_COLOR is unset.
    void write(bool is_error, std::string_view text);
    // Takes the redrawn displays away.
    void clear();
    // Whether a write has failed, as when the reader of a pipe has gone.
    bool is_broken() const { return m_is_broken; }

private:
    void put(int fd, std::string_view text);
    void erase_live();
    void draw_live();

    int m_out;
    int m_err;
    std::map<std::string, std::string> m_live;
    std::size_t m_lines_drawn = 0;
    bool m_mid_line = false;
    bool m_is_broken = false;
};

} // namespace xspawn::relay
