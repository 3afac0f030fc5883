// One attempt at a job, as its supervisor sees it: who has come, what each is to do next, and how
// it ended. Passive, and told the time. Orders are states and not events, so none can be missed.
//
// Agents send {"op": ...}:
//   hello    rank, world, host, and from rank 0 the "address" and "port" of its store
//   status   "row" as for rank_watch, "bars", and whether it has "returned" or a "failure"
//   output   type and content, for the journal
//   result   the next bytes of its result
//   end      a last status; with "unwinding", or "signal" if something else told it to stop
#pragma once

#include "diagnose/report.hpp"
#include "launch/engine.hpp"
#include "launch/watch.hpp"

namespace xspawn::launch {

class attempt {
public:
    struct agent {
        std::string route;
        int rank = 0;
        std::string label;
        std::string host;
        double heard_at = 0;
        double unreachable_since = 0;
        std::int64_t next_number = 1;
        json status = json::object();
        std::optional<diagnose::failure> failure;
        bool has_ended = false;
        json orders; // As last sent.
    };

    attempt(const manifest& plan, int number, double now);

    // Null if its rank is taken or out of range, which fails the attempt.
    agent* admit(const std::string& name, const json& hello, double now);
    agent* find(const std::string& name);
    void note_status(agent& from, const json& status, double now);
    // `how` goes on from "rank 1 (pid 12) ".
    void lose(agent& one, const std::string& how);
    // For a cause that is no rank's.
    void fail(std::string why, double now);
    void stop(double now);
    // Looks at the clock. Returns a notice for the journal, or nothing.
    std::string advance(double now);

    // "go" with a "meeting"; "release" once all have returned; "stop"; "dismiss" once all is over.
    json orders() const;
    std::map<std::string, agent>& agents() { return m_agents; }
    bool is_complete() const;
    bool is_over() const { return m_is_over; }
    // With the state "succeeded", "failed", or "stopped" where nothing is to blame.
    outcome conclude() const;
    json overview() const;
    std::string describe() const { return m_watch.describe(); }

private:
    std::vector<diagnose::failure> failures() const;
    std::string watch(double now);
    std::string await_absent(double now);
    bool all_ranks(bool (*test)(const agent&)) const;

    const manifest& m_plan;
    const engine& m_engine;
    int m_number;
    double m_began;
    std::map<std::string, agent> m_agents;
    json m_store;
    rank_watch m_watch;
    double m_watched_at = 0;
    std::optional<double> m_failed_at;
    std::optional<double> m_stopped_at;
    std::optional<double> m_ranks_ended_at;
    std::string m_trouble;
    bool m_has_told_of_absent = false;
    bool m_is_over = false;
};

} // namespace xspawn::launch
