#include "jobs/hosted_job.hpp"

#include "os/network.hpp"

namespace xspawn::jobs {

// The relay's thread writes it.
struct hosted_job::shared_journal {
    explicit shared_journal(const fs::path& file) : writer(file.string()) {}

    std::mutex mutex;
    journal_writer writer;
};

hosted_job::hosted_job(manifest plan, relay::event_loop& loop, relay::cell_id cell)
    : m_job(m_draft.keep(std::move(plan), m_lock)), m_loop(loop), m_cell(cell),
      m_journal(std::make_shared<shared_journal>(m_job.folder() / "journal")) {
    fs::create_directory(m_job.result_of(0).parent_path());
    loop.record(cell, [journal = m_journal](const relay::speaker& who, const std::string& type,
                                            const json& content) {
        const auto label = who.label.substr(who.label.find('/') + 1); // After the job's name.
        const std::scoped_lock lock(journal->mutex);
        journal->writer.append({relay::rank_in(label), label, type, content});
    });
}

void hosted_job::describe(const ranks::monitor& view, bool at_once) {
    if (!at_once && steady_time() - m_described_at < 0.5) {
        return;
    }
    m_described_at = steady_time();
    auto overview = overview_of(view.seen, view.samples,
                                std::vector(view.samples.size(), os::host_name() + " (kernel)"));
    {
        const std::scoped_lock lock(m_journal->mutex);
        overview["latest"] = m_journal->writer.latest_metrics();
    }
    m_job.write_overview(overview);
}

void hosted_job::conclude(outcome ended) {
    m_loop.record(m_cell, {});
    ended.ended = wall_time();
    m_job.write("outcome.json", ended);
    m_lock.close();
}

} // namespace xspawn::jobs
