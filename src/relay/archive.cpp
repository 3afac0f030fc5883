#include "relay/archive.hpp"

#include <algorithm>

namespace xspawn::relay {
namespace {

constexpr std::size_t most_tracks = 256;

} // namespace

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
