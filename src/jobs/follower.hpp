// Replays a job's output into a sink, and follows the rest. Passive; it changes nothing in the job.
#pragma once

#include "jobs/job.hpp"
#include "relay/transcript.hpp"

namespace xspawn::jobs {

class follower {
public:
    struct view {
        relay::output_options output;
        std::optional<int> rank; // Only this one.
        bool shows_panel = true;
        relay::cell_id cell = 0;
        bool is_in_background = false; // Its labels then begin with the run's name.
        bool shows_progress = true;
    };

    follower(job work, relay::sink& to, view how);

    // Publishes what is new. Gives the outcome once all before it has been published; its state is
    // "running" if the job goes on, and empty if there is more to replay at once.
    outcome advance();

private:
    relay::speaker speaker_of(int rank, const std::string& label) const;
    void replay(entry& what);
    void show_overview(bool is_over);

    job m_job;
    view m_view;
    relay::transcript m_transcript;
    journal_reader m_journal;
    json m_overview;
    ranks::panel m_panel;
    std::map<int, std::size_t> m_bars_drawn;
};

} // namespace xspawn::jobs
