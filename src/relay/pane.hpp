// The part of a cell that belongs to a rank once it has called clear_output.
//
// Jupyter's clear_output would wipe what other ranks and runs have shown too. The rank's later text
// and displays therefore go to displays of its own, which a clear hands out again.
#pragma once

#include "base/messages.hpp"

namespace xspawn::relay {

class pane {
public:
    using output = std::pair<std::string, json>; // A Jupyter message's type and content.

    // With `waits`, the old output stays until there is new.
    void clear(bool waits);
    // A rank that goes on without clearing gets ordinary output again.
    bool has_room() const;
    // The message that shows a display's content in the next place.
    output place(json content);
    // The messages that empty the places which have been cleared and not filled again.
    std::vector<output> tidy();

private:
    std::vector<std::string> m_places; // Their display ids.
    std::size_t m_used = 0;
    std::size_t m_filled = 0;
    bool m_waits = false;
};

} // namespace xspawn::relay
