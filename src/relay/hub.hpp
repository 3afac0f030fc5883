// The relay: one thread, which never takes Python's lock, reads every pipe of a session, watches
// every worker and answers their owners. There is one hub, in the process that shows the output.
//
// Owners at any depth reach it through the link, a socket that they inherit; requests.cpp and
// inquiries.cpp list what they can ask. All public functions are thread-safe, and none may be
// called in a fork.
#pragma once

#include "relay/archive.hpp"
#include "relay/roster.hpp"
#include "supervise/link.hpp"
#include "supervise/workspace.hpp"

#include <deque>
#include <mutex>
#include <thread>

namespace xspawn::relay {

class hub {
public:
    explicit hub(sink& to);
    hub(const hub&) = delete;
    hub& operator=(const hub&) = delete;
    ~hub();

    // Relays the host process's own output too. `on_error_text` sees the lines of its stderr.
    void listen(os::descriptor out, os::descriptor err,
                std::function<void(std::string_view)> on_error_text);

    cell_id begin_cell();
    cell_id cell() const { return m_cell; }
    // Publishes all that has been written so far.
    void drain();
    // The same, with the failures that were being held and the tail of a flood.
    void end_cell();
    // Ends the workers and removes the session's files. The host's own output is still relayed.
    void close_workspace();

    const std::string& token() const { return m_token; }
    int link() const { return m_link.far.get(); }

private:
    struct request_handlers;
    struct inquiry_handlers;
    using handler = json (*)(hub&, supervise::record&);

    static const std::map<std::string, handler>& inquiries();
    std::vector<member*> named(const supervise::record& request);
    void call_for_input();

    void run();
    std::chrono::milliseconds patience();
    std::size_t pump(const std::vector<int>* ready);
    void watch(member& each, bool measure);
    void publish(bool everything);
    void serve(supervise::record& request);
    void on_event(int id, cell_id cell, const json& event);
    void on_text(cell_id cell, std::string_view text);
    void print(cell_id cell, std::string text);
    transcript& transcript_of(cell_id cell);
    bool is_crowded(cell_id cell);

    sink& m_sink;
    const std::string m_token;
    os::socket_ends m_link;
    std::atomic<cell_id> m_cell = 0;

    std::mutex m_mutex; // Guards all below.
    output_options m_options;
    std::unique_ptr<supervise::workspace> m_workspace;
    std::unique_ptr<source> m_own_output;
    diagnose::fork_frames m_fork_frames;
    roster m_roster;
    archive m_archive;
    std::optional<supervise::record> m_prompt; // A worker's request for input, not yet answered.
    bool m_prompt_is_taken = false;
    bool m_host_takes_prompts = false;
    std::map<cell_id, transcript> m_transcripts;
    std::set<cell_id> m_cells_with_news;
    std::deque<cell_id> m_cancelled;
    std::vector<std::string> m_learned;
    std::map<std::string, std::set<int>> m_notices; // Who has given each.
    std::size_t m_most_workers = 0;
    int m_last_id = 0;
    bool m_closing = false;
    bool m_stop = false;
    clock::time_point m_published_at;
    clock::time_point m_measured_at;
    std::thread m_thread;
};

} // namespace xspawn::relay
