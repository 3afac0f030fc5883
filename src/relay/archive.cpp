#include "relay/archive.hpp"

#include "diagnose/report.hpp"

#include <algorithm>
#include <set>

namespace xspawn::relay {
namespace {

constexpr std::size_t most_exceptions = 64;
constexpr std::size_t most_tracks = 256;
// A cell may catch one launch's failure and go on to another.
constexpr std::int64_t longest_cascade = 5'000'000'000;

} // namespace

void archive::add_exception(cell_id cell, std::string worker, const json& trace,
                            std::int64_t time) {
    diagnose::failure what;
    what.error = trace.get<diagnose::trace>();
    m_exceptions.push_back({cell, std::move(worker), time, diagnose::is_knock_on(what), trace});
    if (m_exceptions.size() > most_exceptions) {
        m_exceptions.pop_front();
    }
}

std::string archive::post_mortem(const std::string& worker) const {
    const exception* chosen = nullptr;
    std::set<std::string> others;
    for (auto at = m_exceptions.rbegin(); at != m_exceptions.rend(); ++at) {
        const auto& latest = m_exceptions.back();
        const bool is_related = at->cell == latest.cell && latest.time - at->time < longest_cascade;
        if (is_related) {
            others.insert(at->worker);
        }
        if (!worker.empty()) {
            chosen = chosen == nullptr && at->worker == worker ? &*at : chosen;
        } else if (chosen == nullptr ||
                   (is_related && std::pair(at->is_knock_on, at->time) <
                                      std::pair(chosen->is_knock_on, chosen->time))) {
            chosen = &*at;
        }
    }
    if (chosen == nullptr) {
        return {};
    }
    auto text = diagnose::post_mortem(chosen->worker, chosen->trace);
    others.erase(chosen->worker);
    if (!others.empty()) {
        text += "\nFailed too: " + diagnose::names_of({others.begin(), others.end()}) +
                ". For one of them, use `%xspawn debug " + *others.begin() + "`.\n";
    }
    return text;
}

void archive::add_track(diagnose::track ended) {
    m_tracks.push_back(std::move(ended));
    if (m_tracks.size() > most_tracks) {
        m_tracks.pop_front();
    }
}

std::vector<diagnose::track> archive::last_run(std::vector<diagnose::track> living) const {
    auto tracks = std::move(living);
    tracks.insert(tracks.end(), m_tracks.begin(), m_tracks.end());
    std::erase_if(tracks, [](const auto& each) { return each.marks.empty(); });
    cell_id latest = 0;
    for (const auto& each : tracks) {
        latest = std::max(latest, each.marks.back().cell);
    }
    std::erase_if(tracks, [&](const auto& each) { return each.marks.back().cell != latest; });
    std::ranges::sort(tracks, {}, [](const auto& each) { return each.marks.front().time; });
    return tracks;
}

} // namespace xspawn::relay
