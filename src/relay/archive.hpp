// The timelines of the latest workers, kept for a look after the fact.
#pragma once

#include "diagnose/timeline.hpp"
#include "relay/sink.hpp"

#include <deque>

namespace xspawn::relay {

class archive {
public:
    void add_track(diagnose::track ended);
    // Those of the latest cell in which any worker did something.
    std::vector<diagnose::track> last_run(std::vector<diagnose::track> living) const;

private:
    std::deque<diagnose::track> m_tracks;
};

} // namespace xspawn::relay
