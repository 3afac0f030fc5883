// Follows ranks from one inspection to the next: for the panel, and to tell when they hang.
// Passive. A rank has made progress if it has written, moved or run any Python.
#pragma once

#include "diagnose/trace.hpp"
#include "relay/sink.hpp"

#include <map>
#include <set>

namespace xspawn::launch {

using relay::json;

class rank_watch {
public:
    explicit rank_watch(double hang_after) : m_hang_after(hang_after) {}

    // `rows` are the hub's answer to "inspect". One whose work is over has a "fate": "returned",
    // "failed" or "stopped". Returns the report on a hang, once for each set of places.
    std::string observe(const json& rows, double now);
    // Whether the next inspection should insist on answers.
    bool insists() const;
    // Whether each rank that is still at work has stood so long in a call that needs its peers.
    bool all_wait_for_peers(double seconds) const;
    // "ranks 0, 2 in all_reduce at In[5] line 12; rank 1 has returned"
    std::string describe() const;
    // For panel().
    json summary() const;

private:
    struct rank {
        std::string label;
        std::string fate;
        diagnose::stack frames;
        bool is_silent = false; // It did not answer the last inspection.
        bool is_starting = true;
        std::size_t utterances = 0;
        double cpu_seconds = 0;
        double cpu_share = 0;
        std::size_t memory = 0;
        double seen_at = 0;
        double moved_at = 0;
    };

    static void update(rank& one, const json& row, double now);
    bool is_still(const rank& one) const;
    std::string state_of(const rank& one) const;

    double m_hang_after;
    double m_start = -1;
    std::vector<rank> m_ranks;
    std::set<std::string> m_reported;
};

// The content of a display message. It has no display id yet.
json panel(const json& summary, bool is_over);
// For the failure of a rank that lost contact with these.
std::string note_on_returned(const std::vector<std::string>& ranks);

} // namespace xspawn::launch
