#include "workers/history.hpp"

#include <algorithm>
#include <chrono>

namespace xspawn::workers {
namespace {

using diagnose::phase;

std::int64_t now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

} // namespace

void history::mark(phase what, std::int64_t cell) {
    const auto time = now();
    if (m_count > 0 && m_marks.at(m_count - 1).cell == cell) {
        const auto& last = m_marks.at(m_count - 1);
        m_totals.at(static_cast<std::size_t>(last.what)) += time - last.time;
    } else {
        m_totals = {};
    }
    if (m_count == m_marks.size()) {
        thin_out();
    }
    m_marks.at(m_count) = {time, cell, what};
    ++m_count;
}

void history::thin_out() {
    const auto length = [&](std::size_t at) {
        return m_marks.at(at + 1).time - m_marks.at(at).time;
    };
    std::vector<std::int64_t> lengths;
    for (std::size_t at = 0; at + 1 < m_count; ++at) {
        lengths.push_back(length(at));
    }
    const auto cut = lengths.begin() + static_cast<std::ptrdiff_t>(lengths.size() * 3 / 4);
    std::ranges::nth_element(lengths, cut);
    // Only the latest cell is ever drawn.
    const auto cell = m_marks.at(m_count - 1).cell;
    std::size_t kept = 0;
    for (std::size_t at = 0; at < m_count; ++at) {
        const auto each = m_marks.at(at);
        const bool is_long = at + 1 < m_count && length(at) > *cut;
        if (each.cell == cell && (kept == 0 || at + 1 == m_count ||
                                  (is_long && each.what != m_marks.at(kept - 1).what))) {
            m_marks.at(kept++) = each;
        }
    }
    m_count = kept;
}

diagnose::track history::read() const {
    diagnose::track copy;
    const auto count = static_cast<std::ptrdiff_t>(std::min(m_count, m_marks.size()));
    copy.marks.assign(m_marks.begin(), m_marks.begin() + count);
    std::erase_if(copy.marks, [cell = count > 0 ? copy.marks.back().cell : 0](const auto& each) {
        return each.cell != cell || static_cast<std::size_t>(each.what) >= diagnose::phase_count;
    });
    copy.totals = m_totals;
    if (!copy.marks.empty() && copy.marks.back().what != phase::idle) {
        const auto last = copy.marks.back();
        copy.totals.at(static_cast<std::size_t>(last.what)) += now() - last.time;
        copy.marks.push_back({now(), last.cell, phase::idle});
    }
    return copy;
}

} // namespace xspawn::workers
