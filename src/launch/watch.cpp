#include "launch/watch.hpp"

#include "diagnose/report.hpp"
#include "diagnose/style.hpp"
#include "diagnose/table.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace xspawn::launch {

void rank_watch::update(rank& one, const json& row, double now) {
    if (!one.fate.empty()) {
        return;
    }
    one.fate = row.value("fate", "");
    auto frames = row.value("frames", diagnose::stack{});
    const auto utterances = row.value("utterances", one.utterances);
    const double cpu_seconds = row.value("cpu_seconds", one.cpu_seconds);
    one.is_silent = frames.empty();
    one.is_starting = row.value("state", "starting") == "starting";
    if (one.is_starting || row.value("has_run", false) || row.value("is_debugged", false) ||
        utterances != one.utterances || (!frames.empty() && frames != one.frames)) {
        one.moved_at = now;
    }
    if (!frames.empty()) {
        one.frames = std::move(frames);
    }
    if (now > one.seen_at) {
        one.cpu_share = (cpu_seconds - one.cpu_seconds) / (now - one.seen_at);
    }
    one.utterances = utterances;
    one.cpu_seconds = cpu_seconds;
    one.memory = row.value("memory", one.memory);
    one.seen_at = now;
}

std::string rank_watch::observe(const json& rows, double now) {
    m_start = m_start < 0 ? now : m_start;
    for (const auto& row : rows) {
        auto one = std::ranges::find(m_ranks, row.at("label").get<std::string>(), &rank::label);
        if (one == m_ranks.end()) {
            one = m_ranks.insert(one, {.label = row.at("label"),
                                       .cpu_seconds = row.value("cpu_seconds", 0.0),
                                       .seen_at = now,
                                       .moved_at = now});
        }
        update(*one, row, now);
    }
    const bool all_still = std::ranges::all_of(
        m_ranks, [this](const rank& one) { return !one.fate.empty() || is_still(one); });
    double longest = 0;
    std::string places;
    for (const auto& one : m_ranks) {
        if (is_still(one) && (all_still || diagnose::waits_for_peers(one.frames))) {
            longest = std::max(longest, now - one.moved_at);
            places += one.label + diagnose::whereabouts(one.frames);
        }
    }
    if (longest < m_hang_after || !m_reported.insert(places).second) {
        return {};
    }
    return fmt::format("{}{} for {}: {}. Nothing has been stopped.\n",
                       diagnose::paint(diagnose::ink::yellow, "xspawn: "),
                       all_still ? "no progress" : "waiting", diagnose::duration_text(longest),
                       describe());
}

bool rank_watch::is_still(const rank& one) const {
    return one.fate.empty() && one.seen_at - one.moved_at >= std::min(1.5, m_hang_after / 2);
}

bool rank_watch::insists() const {
    return std::ranges::any_of(m_ranks, [this](const rank& one) {
        const double still = one.seen_at - one.moved_at;
        return one.is_silent && one.fate.empty() && still > m_hang_after / 2 &&
               still < m_hang_after;
    });
}

bool rank_watch::all_wait_for_peers(double seconds) const {
    return std::ranges::all_of(m_ranks, [&](const rank& one) {
        return !one.fate.empty() ||
               (one.seen_at - one.moved_at >= seconds && diagnose::waits_for_peers(one.frames));
    });
}

std::string rank_watch::describe() const {
    std::vector<std::pair<std::string, std::vector<std::string>>> groups;
    for (const bool finished : {false, true}) {
        for (const auto& one : m_ranks) {
            if (one.fate.empty() == finished) {
                continue;
            }
            const auto state = finished ? one.fate
                               : one.frames.empty()
                                   ? "with no answer"
                                   : (is_still(one) ? "" : "running ") + whereabouts(one.frames);
            auto group = std::ranges::find_if(groups, [&](auto& g) { return g.first == state; });
            group = group != groups.end() ? group : groups.insert(group, {state, {}});
            group->second.push_back(one.label);
        }
    }
    std::vector<std::string> parts;
    for (const auto& [state, labels] : groups) {
        const auto* verb = labels.size() > 1 ? "have " : "has ";
        parts.push_back(fmt::format("{} {}{}", diagnose::names_of(labels),
                                    state.find(' ') == state.npos ? verb : "", state));
    }
    return fmt::format("{}", fmt::join(parts, "; "));
}

std::string rank_watch::state_of(const rank& one) const {
    if (!one.fate.empty() || one.is_starting) {
        return one.fate.empty() ? "starting" : one.fate;
    }
    if (!is_still(one) || one.frames.empty()) {
        return "running";
    }
    constexpr double idle_share = 0.2;
    return (one.cpu_share < idle_share ? "waiting " : "busy ") + diagnose::whereabouts(one.frames);
}

json rank_watch::summary() const {
    // The last state of a short run is not worth its room in the notebook.
    constexpr double worth_keeping = 10;
    auto rows = json::array();
    if (std::ranges::all_of(m_ranks, [this](const rank& one) {
            return !one.fate.empty() && one.seen_at - m_start < worth_keeping;
        })) {
        return rows;
    }
    for (const auto& one : m_ranks) {
        const double seconds = one.seen_at - m_start;
        const double share =
            one.fate.empty() ? one.cpu_share : one.cpu_seconds / std::max(seconds, 1.0);
        rows.push_back({one.label, state_of(one), diagnose::duration_text(seconds),
                        fmt::format("{:.0f}%", 100 * share),
                        one.memory > 0 ? diagnose::byte_size(one.memory) : ""});
    }
    return rows;
}

json panel(const json& summary, bool is_over) {
    auto rows = summary.get<diagnose::table>();
    if (rows.empty()) {
        return {{"data", json::object()}, {"metadata", {{relay::live_mark, "over"}}}};
    }
    rows.insert(rows.begin(), {"", "state", "time", "CPU", "memory"});
    return {
        {"data", {{"text/plain", diagnose::as_text(rows)}, {"text/html", diagnose::as_html(rows)}}},
        {"metadata", {{relay::live_mark, is_over ? "over" : "panel"}}}};
}

std::string note_on_returned(const std::vector<std::string>& ranks) {
    if (ranks.empty()) {
        return {};
    }
    return fmt::format("{}{} {} returned without making this call. All ranks must make the same "
                       "collective calls, in the same order.\n",
                       diagnose::paint(diagnose::ink::yellow, "xspawn: "),
                       diagnose::names_of(ranks), ranks.size() > 1 ? "have" : "has");
}

} // namespace xspawn::launch
