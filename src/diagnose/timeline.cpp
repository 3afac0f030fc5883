#include "diagnose/timeline.hpp"

#include "base/style.hpp"
#include "base/table.hpp"
#include "diagnose/svg.hpp"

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
// These colours stay apart for colour-blind readers.
constexpr std::array<look, phase_count> looks{{{"starting", 's', "#e69f00"},
                                               {"loading", 'l', "#cc79a7"},
                                               {"working", '#', "#0072b2"},
                                               {"collectives", 'c', "#d55e00"},
                                               {"data", 'd', "#009e73"},
                                               {"idle", '.', "#c8c8c8"}}};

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

// The two sorts of waiting are shown only where there was some.
std::vector<std::size_t> phases_of(const std::vector<track>& tracks) {
    std::vector<std::size_t> shown;
    for (std::size_t at = 0; at < phase_count; ++at) {
        const auto what = static_cast<phase>(at);
        if ((what != phase::collective && what != phase::data) ||
            std::ranges::any_of(tracks, [&](const track& one) { return one.totals.at(at) > 0; })) {
            shown.push_back(at);
        }
    }
    return shown;
}

double seconds_in(const track& one, phase what) {
    return static_cast<double>(one.totals.at(static_cast<std::size_t>(what))) / 1e9;
}

// A rank that the others wait for is the one that waits least.
std::string verdict(std::vector<track> ranks) {
    const auto waited = [](const track& one) { return seconds_in(one, phase::collective); };
    std::erase_if(ranks, [&](const track& one) { return waited(one) == 0; });
    if (ranks.size() < 2) {
        return {};
    }
    const auto [least, most] = std::ranges::minmax(ranks, {}, waited);
    const double for_data = seconds_in(least, phase::data);
    const double lead = waited(most) - waited(least);
    if (lead < 0.1 * (waited(least) + for_data + seconds_in(least, phase::working))) {
        return "No rank holds the others up.";
    }
    return fmt::format("The others wait for {}: it spent {} in collectives, and {} spent {}.{}",
                       least.label, duration_text(waited(least)), most.label,
                       duration_text(waited(most)),
                       for_data - seconds_in(most, phase::data) > lead / 2
                           ? " It waited " + duration_text(for_data) + " for its data."
                           : "");
}

std::string with_verdict(const table& rows, const std::vector<track>& tracks) {
    const auto words = verdict(tracks);
    return as_text(rows) + (words.empty() ? "" : "\n") + words;
}

} // namespace

std::string timeline_text(const std::vector<track>& tracks) {
    constexpr std::size_t columns = 48;
    const run whole(tracks);
    table rows{{"", "0 to " + duration_text(whole.seconds())}};
    const auto phases = phases_of(tracks);
    for (const auto at : phases) {
        rows.front().push_back(fmt::format("{} ({})", looks.at(at).name, looks.at(at).letter));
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
        for (const auto totals = whole.totals(each); const auto at : phases) {
            rows.back().push_back(totals[at]);
        }
    }
    return with_verdict(rows, tracks);
}

std::string totals_text(const std::vector<track>& tracks) {
    table rows(tracks.size() + 1, {""});
    for (const auto at : phases_of(tracks)) {
        rows.front().emplace_back(looks.at(at).name);
        for (std::size_t row = 1; const auto& each : tracks) {
            rows[row].front() = each.label;
            rows[row++].push_back(duration_text(seconds_in(each, static_cast<phase>(at))));
        }
    }
    return with_verdict(rows, tracks);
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
    const auto phases = phases_of(tracks);
    std::string picture;
    for (std::size_t at = 0; at < phases.size(); ++at) {
        picture += svg::box(column_end(at) - 48, 19, 48, 4, looks.at(phases[at]).colour) +
                   svg::text(column_end(at), 14, "end", looks.at(phases[at]).name);
    }
    double y = row + 6;
    for (const auto& each : tracks) {
        picture += svg::text(left - 8, y + 13, "end", each.label);
        for (const auto& piece : whole.spans(each)) {
            picture += svg::box(left + (width * piece.from), y, width * (piece.to - piece.from),
                                row - 4, piece.what->colour);
        }
        const auto totals = whole.totals(each);
        for (std::size_t at = 0; at < phases.size(); ++at) {
            picture += svg::text(column_end(at), y + 13, "end", totals[phases[at]]);
        }
        y += row;
    }
    picture += svg::text(left, y + 12, "start", "0") +
               svg::text(left + (width / 2), y + 12, "middle", duration_text(whole.seconds() / 2)) +
               svg::text(left + width, y + 12, "end", duration_text(whole.seconds()));
    const auto words = verdict(tracks);
    return svg::image(column_end(phases.size() - 1) + 4, y + row, picture, "timeline") +
           (words.empty() ? "" : "<p>" + escape_html(words) + "</p>");
}

} // namespace xspawn::diagnose
