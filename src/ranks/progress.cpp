#include "ranks/progress.hpp"

#include "base/digest.hpp"
#include "base/style.hpp"
#include "base/table.hpp"
#include "base/time.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace xspawn::ranks {

void progress::update(rank& one, const sample& seen, double now) {
    if (!one.ending.empty()) {
        return;
    }
    const auto& row = seen.row;
    one.ending = seen.ending;
    one.is_silent = row.frames.empty();
    one.is_starting = row.state == "starting";
    if (one.is_starting || row.has_run || row.is_debugged || row.output_count > one.output_count ||
        (!one.is_silent && row.frames != one.frames)) {
        one.moved_at = now;
    }
    one.frames = one.is_silent ? one.frames : row.frames;
    const double cpu_seconds = std::max(row.cpu_seconds, one.cpu_seconds);
    if (now > one.seen_at) {
        one.cpu_share = (cpu_seconds - one.cpu_seconds) / (now - one.seen_at);
    }
    one.output_count = row.output_count;
    one.cpu_seconds = cpu_seconds;
    one.memory = row.memory > 0 ? row.memory : one.memory;
    one.seen_at = now;
}

std::string progress::observe(const std::vector<sample>& samples, double now) {
    m_start = m_start < 0 ? now : m_start;
    for (std::size_t at = 0; at < samples.size(); ++at) {
        if (at == m_ranks.size()) {
            m_ranks.push_back({.label = samples[at].label,
                               .cpu_seconds = samples[at].row.cpu_seconds,
                               .seen_at = now,
                               .moved_at = now});
        }
        update(m_ranks[at], samples[at], now);
    }
    const bool all_still = std::ranges::all_of(
        m_ranks, [this](const rank& one) { return !one.ending.empty() || is_still(one); });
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
    return fmt::format("{}{}{} for {}: {}. Nothing has been stopped.\n", bold("xspawn: "),
                       m_run.empty() ? "" : "job " + m_run + ": ",
                       all_still ? "no progress" : "waiting", duration_text(longest), describe());
}

bool progress::is_still(const rank& one) const {
    return one.ending.empty() && one.seen_at - one.moved_at >= std::min(1.5, m_hang_after / 2);
}

bool progress::has_still_rank() const {
    return std::ranges::any_of(m_ranks, [this](const rank& one) { return is_still(one); });
}

bool progress::insists() const {
    return std::ranges::any_of(m_ranks, [this](const rank& one) {
        const double still = one.seen_at - one.moved_at;
        return one.is_silent && one.ending.empty() && still > m_hang_after / 2 &&
               still < m_hang_after;
    });
}

bool progress::all_wait_for_peers(double seconds) const {
    return std::ranges::all_of(m_ranks, [&](const rank& one) {
        return !one.ending.empty() ||
               (one.seen_at - one.moved_at >= seconds && diagnose::waits_for_peers(one.frames));
    });
}

std::string progress::describe() const {
    std::vector<std::pair<std::string, std::vector<std::string>>> groups;
    for (const bool finished : {false, true}) {
        for (const auto& one : m_ranks) {
            if (one.ending.empty() == finished) {
                continue;
            }
            const auto state = finished ? one.ending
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

std::string progress::state_of(const rank& one) const {
    if (!one.ending.empty() || one.is_starting) {
        return one.ending.empty() ? "starting" : one.ending;
    }
    if (!is_still(one) || one.frames.empty()) {
        return "running";
    }
    constexpr double idle_share = 0.2;
    return (one.cpu_share < idle_share ? "waiting " : "busy ") + diagnose::whereabouts(one.frames);
}

json progress::summary() const {
    // The last state of a short run is not worth its room in the notebook.
    constexpr double worth_keeping = 10;
    auto rows = json::array();
    if (std::ranges::all_of(m_ranks, [this](const rank& one) {
            return !one.ending.empty() && one.seen_at - m_start < worth_keeping;
        })) {
        return rows;
    }
    for (const auto& one : m_ranks) {
        const double seconds = one.seen_at - m_start;
        const double share =
            one.ending.empty() ? one.cpu_share : one.cpu_seconds / std::max(seconds, 1.0);
        rows.push_back({one.label, state_of(one), duration_text(seconds),
                        fmt::format("{:.0f}%", 100 * share),
                        one.memory > 0 ? byte_size(one.memory) : ""});
    }
    return rows;
}

std::optional<std::pair<std::string, json>> panel::update(const json& summary, bool is_over,
                                                          const std::string& job) {
    const bool is_new = m_id.empty();
    if (!summary.is_array() || (is_new && (is_over || summary.empty()))) {
        return std::nullopt;
    }
    m_id = is_new ? random_id() : m_id;
    json data{{"text/plain", ""}};
    if (auto rows = summary.get<table>(); !rows.empty()) {
        // A page that is reloaded, or a notebook that is saved, gets no more updates.
        const auto time = is_over ? "" : local_time(wall_time(), "at %T");
        rows.insert(rows.begin(), {job.empty() || is_over ? job + time : job + " " + time, "state",
                                   "time", "CPU", "memory"});
        data = {{"text/plain", as_text(rows)}, {"text/html", as_html(rows)}};
    }
    const json metadata{{relay::live_mark, is_over || summary.empty() ? "over" : "panel"}};
    return std::pair(
        is_new ? "display_data" : "update_display_data",
        json{{"data", data}, {"metadata", metadata}, {"transient", {{"display_id", m_id}}}});
}

} // namespace xspawn::ranks
