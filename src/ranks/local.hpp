// Ranks that are workers of the caller, which waits for them and hears their results itself.
#pragma once

#include "ranks/enrolled_rank.hpp"

namespace xspawn::ranks {

// Shows the panel and the notice of a hang in a cell, for one piece of work.
class monitor {
public:
    monitor(relay::client relay, relay::cell_id cell, relay::worker_ids ids,
            std::vector<std::string> labels, double hang_after, bool has_panel, std::string job);

    // `endings` are by rank, as in progress::sample. Does nothing unless it is due or over.
    void look(const std::vector<std::string>& endings, bool is_over);
    double seconds_until_due() const { return std::max(m_due - steady_time(), 0.0); }

    relay::client relay;
    relay::worker_ids ids;
    std::vector<std::string> labels;
    progress seen;
    std::vector<progress::sample> samples; // Of the last look.
    std::string job;                       // Its name, if it is one.

private:
    relay::cell_id m_cell;
    double m_pace;
    double m_panel_from;
    double m_due = 0;
    panel m_panel;
};

class local_attempt {
public:
    // `deadline` is on the steady clock; `timeout` is the limit that it stands for.
    local_attempt(monitor& view, double timeout, double deadline, double grace);

    // By rank: whether it has returned, and whether it has ended.
    std::optional<outcome> advance(const std::vector<std::pair<bool, bool>>& news);
    // For ranks that another process has started: takes the news, and gives no orders yet.
    void meet(const std::vector<std::pair<bool, bool>>& news);
    void ask_to_stop(double grace);
    void keep_agreement(std::int64_t stop_at) { m_attempt.keep_agreement(stop_at); }
    bool is_stopping() const { return m_attempt.is_stopping(); }
    bool releases() const { return m_attempt.releases(); }
    // How long the caller may wait for news.
    double patience() const;

private:
    monitor& m_view;
    attempt m_attempt;
    std::vector<enrolled_rank> m_ranks;
    double m_timeout;
    double m_deadline;
    double m_grace;
};

} // namespace xspawn::ranks
