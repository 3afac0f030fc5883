#include "ranks/map_progress.hpp"

#include "base/style.hpp"
#include "base/text.hpp"

#include <fmt/format.h>

namespace xspawn::ranks {
namespace {

// The rate is taken over at least this many seconds and items, so that it is steady.
constexpr double shortest_window = 30;
constexpr std::int64_t fewest_items = 20;
// An item that has run for less than this is not holding anything up.
constexpr double seconds_worth_naming = 1;

std::string rate_text(double rate) {
    if (rate < 1) {
        return duration_text(1 / rate) + " each";
    }
    return rate < 10 ? fmt::format("{:.1f}/s", rate) : fmt::format("{:.0f}/s", rate);
}

} // namespace

map_progress::map_progress(std::int64_t done_at_start, double now)
    : m_samples{{now, done_at_start}} {}

double map_progress::rate(std::int64_t done, double now) {
    if (done != m_samples.back().done) {
        m_samples.push_back({now, done});
    }
    while (m_samples.size() > 2 && now - m_samples[1].time >= shortest_window &&
           done - m_samples[1].done >= fewest_items) {
        m_samples.pop_front();
    }
    const auto& first = m_samples.front();
    return now > first.time ? static_cast<double>(done - first.done) / (now - first.time) : 0;
}

std::string map_progress::line(const map_counts& counts, const std::optional<oldest_item>& oldest,
                               double now) {
    auto text = counts.total ? fmt::format("{} of {} done", counts.done, *counts.total)
                             : fmt::format("{} done", counts.done);
    if (counts.failed > 0) {
        text += fmt::format(", {} failed", counts.failed);
    }
    if (const double speed = rate(counts.done, now); speed > 0) {
        text += " | " + rate_text(speed);
        if (counts.total && *counts.total > counts.done) {
            const auto missing = static_cast<double>(*counts.total - counts.done);
            text += " | " + duration_text(missing / speed) + " left";
        }
    }
    if (oldest && oldest->seconds >= seconds_worth_naming) {
        text +=
            fmt::format(" | item {} has run for {}", oldest->index, duration_text(oldest->seconds));
        if (!oldest->description.empty()) {
            text += ": " + printable(oldest->description);
        }
    }
    return text;
}

} // namespace xspawn::ranks
