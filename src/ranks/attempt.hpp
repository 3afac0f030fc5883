// One attempt of a group of ranks, local or in a job: when they are released or stopped, and how it
// ended. Passive, and told the time.
#pragma once

#include "ranks/progress.hpp"

namespace xspawn::ranks {

struct rank_state {
    relay::worker_row row;
    bool has_returned = false;
    bool has_ended = false;
    std::optional<diagnose::failure> failure;
    std::optional<diagnose::failure> unwinding; // The exception that it was handling when stopped.
    int signal = 0;                             // By which something else told it to stop.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(rank_state, row, has_returned, has_ended, failure, unwinding,
                                   signal)

// Jobs store it as outcome.json.
struct outcome {
    std::string state; // "running", "succeeded", "failed", "timed out", "stopped" or "lost"
    int exit_code = 0;
    double ended = 0;
    std::string headline;
    std::string report;  // Coloured.
    int rank = -1;       // Of the first cause.
    bool raised = false; // Whether that was an exception.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(outcome, state, exit_code, ended, headline, report, rank, raised)

class attempt {
public:
    // Labels after the first `world` are of helpers, such as a scheduler.
    attempt(const std::vector<std::string>& labels, std::size_t world);

    void note(std::size_t rank, const rank_state& state, double now);
    // `how` goes on from "rank 1 (pid 12) ".
    void lose(std::size_t rank, const std::string& how, double when);
    // For a cause that is no rank's.
    void fail(std::string why, double now);
    void stop(double now) { m_stopped_at = m_stopped_at.value_or(now); }
    // Unless all ranks have returned and ended by then, this is the outcome.
    void stop_with(outcome reason, double now);
    void time_out(double limit, const progress& seen, double now);
    void advance(double now);

    bool has_ended(std::size_t rank) const { return m_ranks.at(rank).state.has_ended; }
    // Whether all have been heard of.
    bool is_complete() const;
    bool is_failing() const { return m_failed_at.has_value(); }
    bool is_stopping() const { return m_stopped_at.has_value(); }
    bool has_stop_reason() const { return m_stop_reason.has_value(); }
    // Whether no rank can need the store any more, so that its server may leave.
    bool releases() const;
    bool is_over() const { return m_is_over; }
    std::vector<progress::sample> samples() const;
    outcome conclude() const;

private:
    struct rank {
        std::string label;
        bool has_come = false;
        rank_state state;
        std::optional<diagnose::failure> loss; // While the others were being stopped.
    };

    std::vector<diagnose::failure> failures() const;
    std::span<const rank> world() const { return std::span(m_ranks).first(m_world); }

    std::vector<rank> m_ranks;
    std::size_t m_world;
    std::optional<double> m_failed_at;
    std::optional<double> m_stopped_at;
    std::optional<double> m_ranks_ended_at;
    std::optional<outcome> m_stop_reason;
    std::string m_trouble;
    bool m_is_over = false;
};

} // namespace xspawn::ranks
