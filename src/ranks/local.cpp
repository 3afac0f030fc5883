#include "ranks/local.hpp"

namespace xspawn::ranks {

namespace request = relay::request;

constexpr double panel_after = 0.5;

monitor::monitor(relay::client to, relay::cell_id cell, relay::worker_ids workers,
                 std::vector<std::string> names, double hang_after, bool has_panel,
                 std::string name)
    : relay(to), ids(std::move(workers)), labels(std::move(names)), seen(hang_after, name),
      job(std::move(name)), m_cell(cell), m_pace(std::min(panel_after, hang_after / 4)),
      m_panel_from(has_panel ? steady_time() + panel_after : INFINITY) {}

void monitor::look(const std::vector<std::string>& endings, bool is_over) {
    if (!is_over && steady_time() < m_due) {
        return;
    }
    const auto rows = relay(request::inspect, ids, seen.insists());
    samples.clear();
    for (std::size_t at = 0; at < ids.size(); ++at) {
        const auto row = std::ranges::find(rows, ids[at], &relay::worker_row::id);
        samples.push_back(
            {labels[at], endings[at], row == rows.end() ? relay::worker_row{} : *row});
    }
    const double now = steady_time();
    m_due = now + m_pace;
    if (const auto hang = seen.observe(samples, now); !hang.empty()) {
        relay(request::post, m_cell, relay::event::say(hang));
    }
    if (const auto shown =
            now >= m_panel_from ? m_panel.update(seen.summary(), is_over, job) : std::nullopt) {
        relay(request::post, m_cell, relay::event::show(shown->first, shown->second));
    }
}

local_attempt::local_attempt(monitor& view, double timeout, double deadline, double grace)
    : m_view(view), m_attempt(view.labels, view.labels.size()), m_timeout(timeout),
      m_deadline(deadline), m_grace(grace) {
    for (const int id : view.ids) {
        m_ranks.emplace_back(view.relay, id);
    }
}

std::optional<outcome> local_attempt::advance(const std::vector<std::pair<bool, bool>>& news) {
    const double now = steady_time();
    for (std::size_t at = 0; at < m_ranks.size(); ++at) {
        if (!m_attempt.has_ended(at)) {
            m_ranks[at].wind_down(m_attempt.stop_at(at));
            m_ranks[at].update(news.at(at).first, news.at(at).second);
            m_attempt.note(at, m_ranks[at].state, now);
        }
    }
    m_attempt.advance(now);
    std::vector<std::string> endings;
    std::ranges::transform(m_attempt.samples(), std::back_inserter(endings),
                           &progress::sample::ending);
    const bool is_late = now >= m_deadline && !m_attempt.is_stopping() &&
                         !m_attempt.has_stop_reason() && !m_attempt.is_over();
    // A look probes them again, and so would lose the answers that stopping them waits for.
    if (!m_attempt.is_stopping() || m_attempt.is_over()) {
        m_view.look(endings, m_attempt.is_over());
    }
    if (is_late) {
        m_attempt.time_out(m_timeout, m_view.seen, m_grace, now);
    }
    if (m_attempt.is_over()) {
        m_view.relay(request::report, m_view.ids, false); // The relay is not to print them too.
        return m_attempt.conclude();
    }
    if (m_attempt.is_stopping()) {
        for (auto& each : m_ranks) {
            each.stop(m_attempt.stops_gently());
        }
    }
    return std::nullopt;
}

void local_attempt::meet(const std::vector<std::pair<bool, bool>>& news) {
    for (std::size_t at = 0; at < m_ranks.size(); ++at) {
        m_attempt.note(at, {.has_returned = news.at(at).first}, steady_time());
    }
}

void local_attempt::ask_to_stop(double grace) {
    const auto what = m_view.job.empty() ? "the ranks were" : "job " + m_view.job + " was";
    m_attempt.ask_to_stop(what + " stopped", m_view.seen.describe(), grace, steady_time());
}

double local_attempt::patience() const {
    return m_attempt.is_failing() || m_attempt.is_stopping() || m_attempt.has_stop_reason()
               ? 0.005
               : std::clamp(m_deadline - steady_time(), 0.0, m_view.seconds_until_due());
}

} // namespace xspawn::ranks
