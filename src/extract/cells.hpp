// The record of the cells that have run, and of where definitions stand in them.
// Not thread-safe: the GIL guards it.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace xspawn::extract {

// Whole lines, counted from 1, both ends included.
struct line_span {
    int first = 0;
    int last = 0;
};

struct cell {
    std::string label; // "In[3]"
    std::vector<std::string> lines;
    std::vector<line_span> statements; // In order. None is inside another.
    int lines_above = 0;               // Lines of the cell before this text, such as "%%time".
};

// One statement of one cell.
struct excerpt {
    std::size_t cell = 0;
    std::size_t statement = 0;
    auto operator<=>(const excerpt&) const = default;
};

class cell_history {
public:
    // `file` is the name that the cell's code objects carry. The same text run again has the same
    // name, and takes the new label.
    void add(const std::string& file, cell entry);
    // The statement that holds a line.
    std::optional<excerpt> find(const std::string& file, int line) const;
    const cell& at(std::size_t index) const { return m_cells.at(index); }

private:
    std::vector<cell> m_cells;
    std::unordered_map<std::string, std::size_t> m_by_file;
};

} // namespace xspawn::extract
