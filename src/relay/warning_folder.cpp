#include "relay/warning_folder.hpp"

#include <algorithm>
#include <cctype>
#include <utility>

namespace xspawn::relay {
namespace {

constexpr std::size_t most_warnings = 1000;
constexpr std::size_t most_lines = 30;

// Whether it has the form "FILE:LINE: CategoryWarning: message".
bool begins_warning(std::string_view line) {
    const auto category_end = line.find("Warning: ");
    const auto place_end = line.rfind(": ", category_end);
    return category_end != line.npos && place_end != line.npos && place_end > 0 &&
           std::isdigit(static_cast<unsigned char>(line[place_end - 1])) != 0;
}

} // namespace

bool warning_folder::is_repeated(const std::string& rank, std::string_view line) {
    auto& at = m_positions[rank];
    if (begins_warning(line)) {
        auto known = m_warnings.find(line);
        if (known == m_warnings.end() && m_warnings.size() < most_warnings) {
            known = m_warnings.emplace(line, warning{rank, {}}).first;
        }
        at = {known == m_warnings.end() ? nullptr : &known->second, 0};
        return at.within != nullptr && at.within->rank != rank;
    }
    auto* within = std::exchange(at.within, nullptr);
    if (within == nullptr) {
        return false;
    }
    const bool is_first = within->rank == rank;
    if (is_first && at.line == within->rest.size()) {
        within->rest.emplace_back(line);
    }
    const bool is_same = at.line < within->rest.size() && within->rest[at.line] == line;
    // The indented line of source is a warning's last.
    if (is_same && !line.starts_with("  ") && ++at.line < most_lines) {
        at.within = within;
    }
    return is_same && !is_first;
}

std::string warning_folder::pass(const std::string& rank, std::string_view text) {
    std::string shown;
    while (!text.empty()) {
        const auto line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
        text.remove_prefix(line.size());
        if (!is_repeated(rank, line)) {
            shown += line;
        }
    }
    return shown;
}

} // namespace xspawn::relay
