// The folder of a local launch. Its ranks are the kernel's own workers, so that they start warm,
// and the kernel does for the folder what a supervisor would. All functions are thread-safe.
//
// A run that has a name or is in the background is listed among the jobs, and its journal has all
// its output. Any other has a folder in the workspace, and a journal of its metrics alone.
#pragma once

#include "jobs/job_writer.hpp"
#include "ranks/local.hpp"
#include "relay/event_loop.hpp"

#include <memory>

namespace xspawn::jobs {

class hosted_job {
public:
    // The run's workers belong to `cell`. It is listed unless `parent` names another folder.
    hosted_job(manifest plan, relay::event_loop& loop, relay::cell_id cell, fs::path parent);
    // For a keeper, which goes on with a folder whose `lock` it has been given.
    hosted_job(job work, os::descriptor lock, relay::event_loop& loop, relay::cell_id cell);

    const job& folder() const { return m_job; }
    // Writes the overview, if that is due or `at_once`.
    void describe(const ranks::monitor& view, bool at_once);
    // The same for a map, whose overview is its line of progress.
    void describe_map(const std::string& progress);
    // For a run with a grace, before its ranks start: if the kernel is asked to end, `program`
    // (xspawn-job) takes the run over. See keeper.hpp.
    void name_keeper(const fs::path& program);
    // For each attempt: by rank, the worker's id and the socket for its result.
    void begin_attempt(const std::vector<std::pair<int, int>>& ranks);
    // The caller must then leave the ranks alone, keep the results that it has, and conclude.
    bool is_handed_over() const;
    void keep_result(int rank, std::string_view bytes);
    // The results must have been kept.
    void conclude(outcome ended);
    // See job_writer.
    bool catch_up();

    // The whole content, if a full disk has left a part of it in memory.
    std::optional<std::string> unsaved_result(int rank) const;
    std::optional<std::string> unsaved_journal() const;

private:
    struct shared_writer;

    void record_output();
    // What the relay's recorder is registered for.
    std::string recorded_run() const { return m_job.plan().label().empty() ? m_job.plan().id : ""; }

    std::optional<draft> m_draft;
    os::descriptor m_lock;
    job m_job;
    relay::event_loop& m_loop;
    relay::cell_id m_cell;
    std::shared_ptr<shared_writer> m_shared;
    bool m_has_keeper = false;
    double m_described_at = steady_time();
};

} // namespace xspawn::jobs
