// The relay: one thread, which never takes the GIL, reads every pipe, observes every worker
// and answers their owners; see messages.hpp. It runs in the host, the process that shows the
// output. All public functions are thread-safe, and none may be called in a fork.
#pragma once

#include "relay/archive.hpp"
#include "relay/messages.hpp"
#include "relay/succession.hpp"
#include "relay/worker_table.hpp"
#include "workers/workspace.hpp"

#include <deque>
#include <mutex>
#include <thread>

namespace xspawn::relay {

class event_loop {
public:
    // An heir gives the `marker` of the relay that it succeeds.
    explicit event_loop(sink& to, std::string marker = "");
    event_loop(const event_loop&) = delete;
    event_loop& operator=(const event_loop&) = delete;
    ~event_loop();

    // Relays the host process's own output too. `on_error_text` sees the lines of its stderr.
    void listen(os::descriptor out, os::descriptor err,
                std::function<void(std::string_view)> on_error_text);

    cell_id begin_cell();
    // A number of its own for work that is to go on beside later cells. Its output goes to this
    // one.
    cell_id branch();
    // See the transcript's functions of these names.
    void record_with(cell_id cell, recorder to, const std::string& run = "");
    void belong_to(cell_id cell, const std::string& run, bool is_beside_others);
    cell_id cell() const { return m_cell; }
    // Reads what workers have written so far, so that it comes before the host's next text.
    void read_workers();
    // Publishes all that has been written so far.
    void drain();
    // The same, with the failures that were being held and the tail of a flood.
    void end_cell();
    // Ends the workers and removes the workspace's files. The host's own output is still relayed.
    void close_workspace();

    // See succession.hpp. An heir is named before the cell's workers start; an empty one is none.
    void name_heir(cell_id cell, heir successor);
    void adopt(const bequeathed_worker& who, cell_id cell, std::vector<os::descriptor> fds);
    // For the socket of the relay that this one succeeds, once that has ended.
    void serve_also(os::descriptor requests);

    // The socket of the worker that stands at a breakpoint, if one does. See offer_debugging.
    os::descriptor debugged_worker();

    const std::string& marker() const { return m_marker; }
    client connect() const { return {m_socket.far.get()}; }

private:
    // These fill the two dispatchers.
    void serve_workspace();
    void serve_owners();
    void serve_inquiries();
    void serve_prompts();
    void serve_events();

    int enrol(const workers::worker_identity& who, cell_id cell, bool is_awaited);
    worker_entry& add_worker(int id, const workers::worker_identity& who, cell_id cell,
                             std::vector<os::descriptor>& fds);
    void foresee_end();
    void hand_over(cell_id cell, const heir& successor);
    cell_id interrupt();
    worker_row row_of(worker_entry& each);
    std::string gpu_holders(const std::string& uuid);
    void call_for_input();
    bool has_debugged_worker() const;
    void forget_old_cells();

    void run();
    std::chrono::milliseconds patience();
    std::size_t pump(const std::vector<int>* ready);
    bool serve_waiting(int socket);
    void observe(worker_entry& each, bool measure);
    void publish(bool everything);
    void serve(received& request);
    void on_event(int id, cell_id cell, const json& event);
    void on_text(cell_id cell, std::string_view text);
    void print(cell_id cell, std::string text);
    transcript& transcript_of(cell_id cell);
    bool is_crowded(cell_id cell);

    sink& m_sink;
    const std::string m_marker;
    os::socket_ends m_socket;
    std::atomic<cell_id> m_cell = 0;

    std::mutex m_mutex; // Guards all below.
    dispatcher<> m_requests;
    dispatcher<worker_entry*, cell_id> m_events;
    received* m_serving = nullptr;
    output_options m_options;
    std::unique_ptr<workers::workspace> m_workspace;
    std::unique_ptr<pipe_reader> m_own_output;
    worker_table m_workers;
    archive m_archive;
    std::optional<received> m_prompt; // A worker's request for input, not yet answered.
    bool m_prompt_is_taken = false;
    os::descriptor m_debugged;
    bool m_host_takes_prompts = false;
    std::map<cell_id, transcript> m_transcripts;
    std::set<cell_id> m_cells_with_news;
    std::set<cell_id> m_branches;
    std::map<cell_id, heir> m_heirs;
    os::descriptor m_inherited_requests;
    std::deque<cell_id> m_cancelled;
    std::set<std::string> m_changed_globals;
    std::vector<std::string> m_learned;
    std::map<std::string, std::size_t> m_gpu_memory; // The host's.
    std::map<std::string, std::set<int>> m_notices;  // Who has given each.
    std::size_t m_most_workers = 0;
    cell_id m_last_cell = 0;
    int m_last_id = 0;
    bool m_is_ending = false;
    bool m_closing = false;
    bool m_stop = false;
    clock::time_point m_published_at;
    clock::time_point m_measured_at;
    std::thread m_thread;
};

} // namespace xspawn::relay
