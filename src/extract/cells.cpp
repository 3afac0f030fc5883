#include "extract/cells.hpp"

#include <algorithm>

namespace xspawn::extract {

void cell_history::add(const std::string& file, cell entry) {
    const auto [known, is_new] = m_by_file.try_emplace(file, m_cells.size());
    if (is_new) {
        m_cells.push_back(std::move(entry));
    } else {
        m_cells[known->second] = std::move(entry);
    }
}

std::optional<excerpt> cell_history::find(const std::string& file, int line) const {
    const auto known = m_by_file.find(file);
    if (known == m_by_file.end()) {
        return std::nullopt;
    }
    const auto& statements = m_cells[known->second].statements;
    const auto found = std::ranges::lower_bound(statements, line, {}, &line_span::last);
    if (found == statements.end() || found->first > line) {
        return std::nullopt;
    }
    return excerpt{known->second, static_cast<std::size_t>(found - statements.begin())};
}

} // namespace xspawn::extract
