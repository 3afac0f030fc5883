// Writes what a running job produces into its folder: the journal, results, overview and outcome.
// A full disk loses none of it. What finds no room is held in memory, the outcome says so, and
// `catch_up` writes it once there is room. Passive, and not thread-safe.
#pragma once

#include "jobs/job.hpp"

namespace xspawn::jobs {

class job_writer {
public:
    explicit job_writer(job work);

    journal_writer& journal() { return m_journal; }
    // Drops what an earlier attempt of this rank has left.
    void begin_result(int rank);
    void add_to_result(int rank, std::string_view bytes);
    // Null if the rank has sent nothing.
    const patient_file* result_of(int rank) const;
    // Writes ranks.json, with the latest metrics.
    void describe(json overview);
    void conclude(outcome ended);
    // After the end. Returns whether nothing is left to do: all is written, or the job is removed.
    bool catch_up();

private:
    // Writes what it can. Returns a sentence on the rest, or nothing.
    std::string write_held();

    job m_job;
    journal_writer m_journal;
    std::map<int, patient_file> m_results;
    json m_unwritten_overview;
    outcome m_outcome;
};

} // namespace xspawn::jobs
