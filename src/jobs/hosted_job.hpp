// The folder of a local run in the background. Its ranks are the kernel's own workers, so that they
// start warm, and the kernel does for the folder what a supervisor would.
#pragma once

#include "jobs/job.hpp"
#include "ranks/local.hpp"
#include "relay/event_loop.hpp"

#include <memory>

namespace xspawn::jobs {

class hosted_job {
public:
    // All that `loop` relays for `cell` goes to the journal too.
    hosted_job(manifest plan, relay::event_loop& loop, relay::cell_id cell);

    const job& folder() const { return m_job; }
    // Writes the overview, if that is due or `at_once`.
    void describe(const ranks::monitor& view, bool at_once);
    // The results must have been written.
    void conclude(outcome ended);

private:
    struct shared_journal;

    draft m_draft;
    os::descriptor m_lock;
    job m_job;
    relay::event_loop& m_loop;
    relay::cell_id m_cell;
    std::shared_ptr<shared_journal> m_journal;
    double m_described_at = 0;
};

} // namespace xspawn::jobs
