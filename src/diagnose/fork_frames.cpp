#include "diagnose/fork_frames.hpp"

#include "base/text.hpp"

#include <algorithm>
#include <utility>

namespace xspawn::diagnose {

void fork_frames::add_cell(const std::string& file, std::string label, std::string_view source) {
    m_cells[file] = {std::move(label), split_lines(source)};
}

stack fork_frames::resolve(stack frames) const {
    const auto is_fork = [](const frame& inner, const frame& outer) {
        return inner.function == "_bootstrap" && outer.file.ends_with("/popen_fork.py");
    };
    const auto start = std::adjacent_find(frames.rbegin(), frames.rend(), is_fork);
    frames.erase(frames.begin(), start.base());
    for (auto& at : frames) {
        const auto found = m_cells.find(at.file);
        if (at.cell.empty() && found != m_cells.end() && at.line >= 1 &&
            std::cmp_less_equal(at.line, found->second.lines.size())) {
            at.cell = found->second.label;
            at.text = found->second.lines[static_cast<std::size_t>(at.line) - 1];
        }
    }
    return frames;
}

} // namespace xspawn::diagnose
