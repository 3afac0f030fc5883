// One rank of a job, as its agent holds it: the process, with a relay of its own for it and its
// workers. Nothing of it outlives this object, or the agent.
//
// A Python rank finds a socket at descriptor 3, gets its order there, tells there that it has
// returned, and is released by its closing. xspawn/_launch/job_rank.py is the other side.
#pragma once

#include "launch/job.hpp"
#include "os/program.hpp"
#include "relay/hub.hpp"
#include "relay/queue_sink.hpp"

namespace xspawn::launch {

class rank_process {
public:
    // `listener` is the socket of the store that it is to serve, or -1.
    rank_process(const job& work, const std::string& python, const std::string& label,
                 os::environment variables, int listener);

    relay::queue_sink& output() { return m_output; }
    // Looks at it. Once it has ended, all its output is in the queue.
    void poll();
    bool has_ended() const { return m_has_ended; }
    bool has_returned() const { return m_has_returned; }
    // Where it leaves what it returned or raised.
    fs::path result_file() const { return m_folder / "result"; }
    // As the hub answers "inspect" and "failure".
    json inspect(bool insists);
    json failure();

    void release();
    // A Python rank is asked first what it is handling. poll() carries on.
    void stop();

private:
    json ask(json request, std::vector<int> fds = {});
    // It and all that descends from it.
    std::set<int> living() const;

    const manifest& m_plan;
    relay::queue_sink m_output;
    relay::hub m_hub{m_output};
    fs::path m_folder;
    std::string m_token;
    os::descriptor m_socket;
    std::optional<os::child> m_child;
    int m_id = 0;
    std::optional<supervise::clock::time_point> m_stop_due;
    supervise::clock::time_point m_next_search;
    bool m_is_stopping = false;
    bool m_is_reaped = false;
    bool m_has_ended = false;
    bool m_has_returned = false;
};

} // namespace xspawn::launch
