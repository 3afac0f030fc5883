#include "jobs/job_writer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace xspawn::jobs {

job_writer::job_writer(job work)
    : m_job(std::move(work)), m_journal((m_job.folder() / "journal").string()) {
    fs::create_directory(m_job.result_of(0).parent_path());
}

void job_writer::begin_result(int rank) {
    m_results.erase(rank);
    fs::remove(m_job.result_of(rank));
}

void job_writer::add_to_result(int rank, std::string_view bytes) {
    auto& file = m_results.try_emplace(rank, m_job.result_of(rank)).first->second;
    file.append(bytes);
    file.close();
}

const patient_file* job_writer::result_of(int rank) const {
    const auto found = m_results.find(rank);
    return found == m_results.end() ? nullptr : &found->second;
}

void job_writer::describe(json overview) {
    overview["latest"] = m_journal.latest_metrics();
    try {
        m_job.write("ranks.json", overview);
        m_unwritten_overview = {};
    } catch (const std::system_error&) {
        m_unwritten_overview = std::move(overview);
    }
}

std::string job_writer::write_held() {
    std::vector<std::string> lacking;
    const bool has_journal = m_journal.file().catch_up();
    if (!m_unwritten_overview.is_null()) {
        describe(m_unwritten_overview);
    }
    if (!has_journal || !m_unwritten_overview.is_null()) {
        lacking.emplace_back("its last output and metrics");
    }
    bool has_results = true;
    for (auto& [rank, file] : m_results) {
        has_results &= file.catch_up();
        file.close();
    }
    if (!has_results) {
        lacking.emplace_back("its results");
    }
    return lacking.empty() ? "" : fmt::format("{}", fmt::join(lacking, ", and "));
}

void job_writer::conclude(outcome ended) {
    m_outcome = std::move(ended);
    m_outcome.ended = wall_time();
    m_outcome.unsaved = write_held();
    if (m_journal.has_lost_entries()) {
        m_outcome.report += "xspawn: the disk was full for so long that some output is lost.\n";
    }
    m_journal.file().close();
    m_job.write_outcome(m_outcome);
}

bool job_writer::catch_up() {
    if (m_job.is_removed()) {
        return true;
    }
    if (m_outcome.unsaved.empty() && !m_job.read("outcome.json").empty()) {
        return true;
    }
    auto later = m_outcome;
    later.unsaved = write_held();
    m_journal.file().close();
    try {
        m_job.write("outcome.json", later);
    } catch (const std::system_error&) {
        return false;
    }
    m_outcome = std::move(later);
    return m_outcome.unsaved.empty();
}

} // namespace xspawn::jobs
