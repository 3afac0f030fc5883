// What is kept of workers for a look after the fact: their exceptions, with the local variables,
// and their timelines. Only the latest are kept.
#pragma once

#include "diagnose/timeline.hpp"
#include "relay/sink.hpp"

#include <deque>

namespace xspawn::relay {

class archive {
public:
    void add_exception(cell_id cell, std::string worker, const json& trace, std::int64_t time);
    // Of this worker, or with no name of the latest first cause. Empty if there is none.
    std::string post_mortem(const std::string& worker) const;

    void add_track(diagnose::track ended);
    // Those of the latest cell in which any worker did something.
    std::vector<diagnose::track> last_run(std::vector<diagnose::track> living) const;

private:
    struct exception {
        cell_id cell;
        std::string worker;
        std::int64_t time;
        bool is_knock_on;
        json trace;
    };

    std::deque<exception> m_exceptions;
    std::deque<diagnose::track> m_tracks;
};

} // namespace xspawn::relay
