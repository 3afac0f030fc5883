// Leaves out a Python warning that another rank of the same cell has just shown word for word.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace xspawn::relay {

class warning_folder {
public:
    // `text` is what this rank has written to stderr. Returns what is left to show.
    std::string pass(const std::string& rank, std::string_view text);

private:
    struct warning {
        std::string rank;              // The first that gave it.
        std::vector<std::string> rest; // Its lines after the first, up to the line of source.
    };
    // The warning whose lines a rank is in the middle of.
    struct position {
        warning* within = nullptr;
        std::size_t line = 0;
    };

    bool is_repeated(const std::string& rank, std::string_view line);

    std::map<std::string, warning, std::less<>> m_warnings; // By their first lines.
    std::map<std::string, position> m_positions;            // By rank.
};

} // namespace xspawn::relay
