// One rank of a job, as its agent holds it: the process, with a relay of its own for it and its
// workers. Nothing of it outlives this object, or the agent.
//
// A Python rank finds a socket at descriptor 3, gets its order there, tells there that it has
// returned, and is released by its closing. It sends a result there too if the disk is full.
// xspawn/_programs/job_rank.py is the other side.
//
// A map's rank also sends "R" with the records of its items, {"claim": N} for more items, and
// {"oldest": ITEM}. It is answered with a list of indexes. See xspawn/_maps/inside/rank.py.
#pragma once

#include "jobs/job.hpp"
#include "jobs/peeks.hpp"
#include "os/program.hpp"
#include "ranks/enrolled_rank.hpp"
#include "relay/event_loop.hpp"
#include "relay/queue_sink.hpp"

namespace xspawn::jobs {

class rank_process {
public:
    // `listener` is the socket of the store that it is to serve, or -1.
    rank_process(const job& work, const std::string& python, const std::string& label,
                 os::environment variables, int listener);

    relay::queue_sink& output() { return m_output; }
    // Looks at it. Once it has ended, all its output is in the queue.
    void poll();
    const ranks::rank_state& state() const { return m_rank->state; }
    // Of what it returned or raised.
    std::string part_of_result(std::size_t offset, std::size_t most) const;
    // What a map's rank has sent since the last call.
    std::vector<std::string> take_map_packets() { return std::exchange(m_map_packets, {}); }
    void grant(const std::vector<std::int64_t>& indexes);
    peek_folder& peeks() { return m_peeks; }
    relay::worker_row inspect(bool insists);
    void release();
    // poll() carries on.
    void stop(bool gently);
    void wind_down(std::int64_t stop_at) { m_rank->wind_down(stop_at); }
    void signal(int number) { os::signal_process(m_is_reaped ? 0 : m_child->pid(), number); }

private:
    // A journal wants the output as it came.
    struct log_queue : relay::queue_sink {
        bool is_a_page() const override { return false; }
    };

    fs::path result_file() const { return m_folder / "result"; }
    // Whether it has ended, with all that a command has left running in the background.
    bool has_ended(std::optional<int> code);
    // It and all that descends from it.
    std::set<int> living() const;

    const manifest& m_plan;
    log_queue m_output;
    relay::event_loop m_loop{m_output};
    relay::client m_relay = m_loop.connect();
    fs::path m_folder;
    peek_folder m_peeks{{}};
    std::string m_result; // If the disk had no room for its file.
    std::vector<std::string> m_map_packets;
    std::string m_workspace_id;
    os::descriptor m_socket;
    std::optional<os::child> m_child;
    std::optional<ranks::enrolled_rank> m_rank;
    std::optional<workers::clock::time_point> m_kill_due; // For a command.
    workers::clock::time_point m_next_search;
    bool m_is_reaped = false;
    bool m_has_returned = false;
};

} // namespace xspawn::jobs
