// Follows ranks from one inspection to the next: for the panel, and to tell when they hang.
// Passive. A rank has made progress if it has written, moved or run any Python.
#pragma once

#include "relay/messages.hpp"
#include "relay/sink.hpp"

#include <map>
#include <set>

namespace xspawn::ranks {

class progress {
public:
    // `run` is its name in the notice of a hang, if it has one.
    explicit progress(double hang_after, std::string run = "")
        : m_hang_after(hang_after), m_run(std::move(run)) {}

    struct sample {
        std::string label;
        std::string ending; // Once its work is over: "returned", "failed" or "stopped".
        relay::worker_row row;
    };

    // Returns the report on a hang, once for each set of places.
    std::string observe(const std::vector<sample>& samples, double now);
    // Whether the next inspection should insist on answers.
    bool insists() const;
    // Whether a rank that is at work has stopped making progress.
    bool has_still_rank() const;
    // Whether each rank that is still at work has stood so long in a call that needs its peers.
    bool all_wait_for_peers(double seconds) const;
    // "ranks 0, 2 in all_reduce at In[5] line 12; rank 1 has returned"
    std::string describe() const;
    // For a panel.
    json summary() const;

private:
    struct rank {
        std::string label;
        std::string ending;
        diagnose::stack frames;
        bool is_silent = false; // It did not answer the last inspection.
        bool is_starting = true;
        std::size_t output_count = 0;
        double cpu_seconds = 0;
        double cpu_share = 0;
        std::size_t memory = 0;
        double seen_at = 0;
        double moved_at = 0;
    };

    static void update(rank& one, const sample& seen, double now);
    bool is_still(const rank& one) const;
    std::string state_of(const rank& one) const;

    double m_hang_after;
    std::string m_run;
    double m_start = -1;
    std::vector<rank> m_ranks;
    std::set<std::string> m_reported;
};

// The table of ranks: one display, which is updated in place.
class panel {
public:
    // The type and content of the message that shows this, if one is needed. `job` may be empty.
    std::optional<std::pair<std::string, json>> update(const json& summary, bool is_over,
                                                       const std::string& job);

private:
    std::string m_id;
};

} // namespace xspawn::ranks
