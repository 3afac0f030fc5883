#include "jobs/follower.hpp"

#include "base/text.hpp"

#include <fmt/format.h>

namespace xspawn::jobs {

follower::follower(job work, relay::sink& to, view how)
    : m_job(std::move(work)), m_view(std::move(how)), m_transcript(m_view.cell, to, m_view.output),
      m_journal((m_job.folder() / "journal").string()) {
    m_view.output.labels &= !m_view.rank && (m_job.plan().world() > 1 || m_view.is_in_background);
    if (m_view.rank && (*m_view.rank < 0 || *m_view.rank >= m_job.plan().world())) {
        throw std::invalid_argument("job " + m_job.plan().id + " has the ranks 0 to " +
                                    std::to_string(m_job.plan().world() - 1));
    }
    m_transcript.belong_to(m_job.plan().label(), m_view.is_in_background);
}

relay::speaker follower::speaker_of(int rank, const std::string& label) const {
    const bool has_prefix = m_view.is_in_background && rank >= 0;
    return {rank + 1, has_prefix ? m_job.plan().label() + "/" + label : label};
}

outcome follower::advance() {
    // First, so that an ended job's journal is whole when it is read.
    auto state = m_job.state();
    for (auto& each : m_journal.read()) {
        if (!m_view.rank || each.rank == m_view.rank || each.rank < 0) {
            replay(each);
        }
    }
    if (!m_journal.is_at_end()) {
        m_transcript.flush(true);
        return {};
    }
    const bool is_over = state.state != "running";
    show_overview(is_over);
    is_over ? m_transcript.conclude(true) : m_transcript.flush(true);
    return state;
}

void follower::replay(entry& what) {
    const auto who = speaker_of(what.rank, what.label);
    if (what.type == "stream") {
        const auto where =
            what.content.value("name", "") == "stderr" ? relay::stream::err : relay::stream::out;
        m_transcript.write(who, where, what.content.value("text", ""));
    } else if (what.type == "metrics") {
        for (const auto& [time, values] : metrics_in(what)) {
            m_transcript.add_metrics(who, {time, values, "", attempt_in(what), item_in(what)});
        }
    } else {
        m_transcript.show(what.type, std::move(what.content), who);
    }
}

void follower::show_overview(bool is_over) {
    auto overview = m_job.read("ranks.json");
    if (!is_over && overview == m_overview) {
        return;
    }
    m_overview = overview;
    for (int rank = 0; rank < m_job.plan().world(); ++rank) {
        const auto text = overview.value("bars", json::object()).value(std::to_string(rank), "");
        auto lines = split_lines(is_over || m_view.rank.value_or(rank) != rank ? "" : text);
        auto& drawn = m_bars_drawn[rank];
        lines.resize(drawn = std::max(drawn, lines.size()));
        for (std::size_t at = 0; at < lines.size(); ++at) {
            m_transcript.draw_bar(speaker_of(rank, "rank " + std::to_string(rank)),
                                  fmt::format("{:04}", at), lines[at]);
        }
    }
    if (m_job.plan().is_map) {
        const bool is_shown = m_view.shows_progress && !is_over;
        m_transcript.draw_progress("", is_shown ? overview.value("progress", "") : "", false);
    } else if (auto shown = m_view.shows_panel
                                ? m_panel.update(overview["summary"], is_over, m_job.plan().label())
                                : std::nullopt) {
        m_transcript.show(shown->first, std::move(shown->second));
    }
}

} // namespace xspawn::jobs
