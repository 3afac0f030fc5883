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
    std::optional<std::int64_t> questions; // How often it had called stopping() when it was held.
    bool is_warned = false;                // Its engine has announced the end.
    bool has_notice = false;               // And will itself kill it, when it has had its time.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(rank_state, row, has_returned, has_ended, failure, unwinding,
                                   signal, questions, is_warned, has_notice)

// Jobs store it as outcome.json.
struct outcome {
    std::string state; // "running", "succeeded", "failed", "timed out", "stopped" or "lost"
    int exit_code = 0;
    double ended = 0;
    std::string headline;
    std::string report;       // Coloured.
    int rank = -1;            // Of the first cause.
    bool raised = false;      // Whether that was an exception.
    bool was_asked = false;   // To stop, by the user or a limit.
    bool has_results = false; // Although it was stopped or timed out: all ranks returned.
    std::string unsaved;      // What the folder lacks because the disk was full.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(outcome, state, exit_code, ended, headline, report,
                                                rank, raised, was_asked, has_results, unsaved)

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
    // The ranks get `grace` seconds to return. Asking again can only shorten that.
    void ask_to_stop(const std::string& headline, const std::string& places, double grace,
                     double now);
    // For ranks that have already been told at which question they stop.
    void keep_agreement(std::int64_t stop_at);
    void time_out(double limit, const progress& seen, double grace, double now);
    void advance(double now);

    bool has_ended(std::size_t rank) const { return m_ranks.at(rank).state.has_ended; }
    // Whether all have been heard of.
    bool is_complete() const;
    bool is_failing() const { return m_failed_at.has_value(); }
    bool is_stopping() const { return m_stopped_at.has_value(); }
    // Whether the user has stopped it, and the ranks have had no notice.
    bool stops_gently() const { return m_stop_reason && !m_grace; }
    // For status_page::stop_at. All ranks are held until each has told how often it has asked. The
    // question after the highest is then one that no rank has had answered.
    std::int64_t stop_at(std::size_t rank) const;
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

    struct grace_period {
        double from;
        double until;
        std::optional<std::int64_t> agreed;
        bool is_half_over = false;
        bool has_run_out = false; // Before all ranks had returned.
        bool has_failure = false;
    };

    void stop_with(outcome reason, double grace, double now);
    void wind_down(grace_period& period, double now);
    outcome conclude_unasked() const;
    std::vector<diagnose::failure> failures() const;
    std::span<const rank> world() const { return std::span(m_ranks).first(m_world); }

    std::vector<rank> m_ranks;
    std::size_t m_world;
    std::optional<double> m_failed_at;
    std::optional<double> m_stopped_at;
    std::optional<double> m_ranks_ended_at;
    std::optional<outcome> m_stop_reason;
    std::optional<grace_period> m_grace;
    std::string m_trouble;
    bool m_is_over = false;
};

} // namespace xspawn::ranks
