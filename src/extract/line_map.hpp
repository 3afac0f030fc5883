// The map from an extracted module's lines back to cells.
//
// It is stored as lines.json beside the module's source.py:
//   {"version": 1, "runs": [{"line": 5, "count": 2, "cell": "In[3]", "cell_line": 1}, ...]}
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace xspawn::extract {

constexpr const char* source_file_name = "source.py";
constexpr const char* line_map_file_name = "lines.json";

// Consecutive lines of the module that come from one cell.
struct line_run {
    int line = 0;
    int count = 0;
    std::string cell;
    int cell_line = 0;
};

struct line_map {
    std::vector<line_run> runs;

    std::optional<line_run> run_at(int line) const;
    std::string to_text() const;
    // Empty unless `source` is the source file of an extracted module.
    static line_map beside(const std::filesystem::path& source);
};

// Rewrites mentions of extracted modules under `folder`, as in Python's plain tracebacks and
// warnings, to name cells.
std::string name_cells(std::string text, const std::string& folder);
// The same for the files of the cells themselves, whose code forks run. `label_of` is given a file
// and a line, and returns nothing if that is not in a cell.
std::string name_cell_files(std::string text,
                            const std::function<std::string(const std::string&, int)>& label_of);

} // namespace xspawn::extract
