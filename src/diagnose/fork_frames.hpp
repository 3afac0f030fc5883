// The stacks of forks. They run the cells' own code, whose files are not on disk, and
// they start with the frames of the process that forked.
#pragma once

#include "diagnose/trace.hpp"

#include <map>

namespace xspawn::diagnose {

class fork_frames {
public:
    void add_cell(const std::string& file, std::string label, std::string_view source);
    // From the last fork on, with the cell and text of each frame that is in a cell.
    stack resolve(stack frames) const;
    // Names cells in place of their files, in the tracebacks and warnings that forks print.
    std::string name_cells(std::string text) const;

private:
    struct cell {
        std::string label;
        std::vector<std::string> lines;
    };

    std::map<std::string, cell> m_cells;
};

} // namespace xspawn::diagnose
