// Extracted modules: a package, named after its content, that holds the text of some definitions.
//
//   source.py    the statements as they stand in their cells. It is never run: that would repeat
//                decorators, defaults and class bodies. Code objects point at it instead.
//   lines.json   see line_map.hpp
//   and the files that the caller adds, such as a loader and its values.
#pragma once

#include "extract/cells.hpp"
#include "extract/line_map.hpp"

#include <map>
#include <set>

namespace xspawn::extract {

struct module_text {
    std::string source;
    line_map lines;
    // Added to a line number in a cell, this gives the line in `source`.
    std::map<excerpt, int> shifts;
};

module_text compose_module(const cell_history& cells, const std::set<excerpt>& excerpts);

// Returns the package's folder under `root`. It appears whole or not at all.
std::filesystem::path write_module(const std::filesystem::path& root, const module_text& text,
                                   const std::map<std::string, std::string_view>& files = {});

} // namespace xspawn::extract
