#include "diagnose/fork_frames.hpp"

#include "base/text.hpp"
#include "extract/line_map.hpp"

#include <algorithm>
#include <utility>

namespace xspawn::diagnose {

void fork_frames::add_cell(const std::string& file, std::string label, std::string_view source) {
    m_cells[file] = {std::move(label), split_lines(source)};
}

std::string fork_frames::name_cells(std::string text) const {
    return extract::name_cell_files(std::move(text), [this](const std::string& file, int /*line*/) {
        const auto found = m_cells.find(file);
        return found == m_cells.end() ? std::string() : found->second.label;
    });
}

stack fork_frames::resolve(stack frames) const {
    const auto is_fork = [](const frame& inner, const frame& outer) {
        return inner.function == "_live" && outer.file.ends_with("/_workers/fork.py");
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
