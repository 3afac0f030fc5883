#include "diagnose/timeline.hpp"

#include "base/style.hpp"
#include "base/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

namespace xspawn::diagnose {
namespace {

struct look {
    const char* name;
    char letter;
    const char* colour;
};
// These colours stay apart for colour-blind readers, on a light or a dark page.
constexpr std::array<look, phase_count> looks{{{"starting", 's', "#e69f00"},
                                               {"loading", 'l', "#cc79a7"},
                                               {"working", '#', "#0072b2"},
                                               {"idle", '.', "#8888"}}};

struct span {
    double from; // As parts of the whole run.
    double to;
    const look* what;
};

class run {
public:
    explicit run(const std::vector<track>& tracks) {
        for (const auto& each : tracks) {
            m_start = std::min(m_start, each.marks.front().time);
            m_end = std::max(m_end, each.marks.back().time);
        }
        m_end = std::max(m_end, m_start + 1);
    }

    double seconds() const { return static_cast<double>(m_end - m_start) / 1e9; }

    std::vector<span> spans(const track& one) const {
        std::vector<span> found;
        for (std::size_t at = 0; at < one.marks.size(); ++at) {
            const auto end = at + 1 < one.marks.size() ? one.marks[at + 1].time : end_of(one);
            found.push_back({part(one.marks[at].time), part(end),
                             &looks.at(static_cast<std::size_t>(one.marks[at].what))});
        }
        return found;
    }

    std::vector<std::string> totals(const track& one) const {
        auto times = one.totals;
        times.back() += end_of(one) - one.marks.back().time;
        std::vector<std::string> texts;
        texts.reserve(times.size());
        for (const auto time : times) {
            texts.push_back(duration_text(static_cast<double>(time) / 1e9));
        }
        return texts;
    }

private:
    std::int64_t end_of(const track& one) const {
        return one.has_ended ? one.marks.back().time : m_end;
    }
    double part(std::int64_t time) const {
        return std::clamp(static_cast<double>(time - m_start) / 1e9 / seconds(), 0.0, 1.0);
    }

    std::int64_t m_start = std::numeric_limits<std::int64_t>::max();
    std::int64_t m_end = 0;
};

std::string label_at(double x, double y, const char* anchor, const std::string& text) {
    return fmt::format(R"(<text x="{:.0f}" y="{:.0f}" text-anchor="{}">{}</text>)", x, y, anchor,
                       escape_html(text));
}

std::string box_at(double x, double y, double width, double height, const look& what) {
    return fmt::format(R"(<rect x="{:.1f}" y="{:.0f}" width="{:.1f}" height="{:.0f}" fill="{}"/>)",
                       x, y, width, height, what.colour);
}

} // namespace

std::string timeline_text(const std::vector<track>& tracks) {
    constexpr std::size_t columns = 48;
    const run whole(tracks);
    table rows{{"", "0 to " + duration_text(whole.seconds())}};
    for (const auto& each : looks) {
        rows.front().push_back(fmt::format("{} ({})", each.name, each.letter));
    }
    for (const auto& each : tracks) {
        std::string bar(columns, ' ');
        for (const auto& piece : whole.spans(each)) {
            for (std::size_t at = 0; at < columns; ++at) {
                const double middle = (static_cast<double>(at) + 0.5) / columns;
                bar[at] = middle >= piece.from && middle < piece.to ? piece.what->letter : bar[at];
            }
        }
        rows.push_back({each.label, bar});
        std::ranges::move(whole.totals(each), std::back_inserter(rows.back()));
    }
    return as_text(rows);
}

std::string timeline_html(const std::vector<track>& tracks) {
    std::size_t longest = 0;
    for (const auto& each : tracks) {
        longest = std::max(longest, each.label.size());
    }
    const double left = 12 + (7 * static_cast<double>(longest));
    constexpr double width = 440;
    constexpr double column = 76;
    constexpr double row = 22;
    const run whole(tracks);
    const auto column_end = [left](std::size_t at) {
        return left + width + (column * static_cast<double>(at + 1));
    };
    std::string picture;
    for (std::size_t at = 0; at < phase_count; ++at) {
        picture += box_at(column_end(at) - 48, 19, 48, 4, looks.at(at)) +
                   label_at(column_end(at), 14, "end", looks.at(at).name);
    }
    double y = row + 6;
    for (const auto& each : tracks) {
        picture += label_at(left - 8, y + 13, "end", each.label);
        for (const auto& piece : whole.spans(each)) {
            picture += box_at(left + (width * piece.from), y, width * (piece.to - piece.from),
                              row - 4, *piece.what);
        }
        const auto totals = whole.totals(each);
        for (std::size_t at = 0; at < phase_count; ++at) {
            picture += label_at(column_end(at), y + 13, "end", totals[at]);
        }
        y += row;
    }
    picture += label_at(left, y + 12, "start", "0") +
               label_at(left + (width / 2), y + 12, "middle", duration_text(whole.seconds() / 2)) +
               label_at(left + width, y + 12, "end", duration_text(whole.seconds()));
    return fmt::format(
        R"svg(<svg viewBox="0 0 {0:.0f} {1:.0f}" width="{0:.0f}" height="{1:.0f}" )svg"
        R"svg(style="max-width:100%" fill="currentColor" font-size="12">{2}</svg>)svg",
        column_end(phase_count - 1) + 4, y + row, picture);
}

} // namespace xspawn::diagnose
