#include "relay/event_loop.hpp"

#include "base/digest.hpp"
#include "diagnose/advice.hpp"
#include "os/process.hpp"
#include "os/survey.hpp"
#include "workers/fork_threads.hpp"

#include <algorithm>

namespace xspawn::relay {
namespace {

using namespace std::chrono_literals;

constexpr auto batch_time = 50ms;
constexpr auto measure_time = 250ms;
constexpr auto unfinished_line_time = 200ms;
constexpr std::size_t largest_batch = std::size_t{1} << 20U;

} // namespace

event_loop::event_loop(sink& to, std::string marker)
    : m_sink(to), m_marker(marker.empty() ? random_id() : std::move(marker)),
      m_socket(os::make_packet_sockets()) {
    serve_workspace();
    serve_owners();
    serve_inquiries();
    serve_prompts();
    serve_events();
    const os::signals_blocked blocked;
    m_thread = std::thread([this] {
        os::name_thread(os::own_thread_id(), workers::own_thread_name);
        run();
    });
}

event_loop::~event_loop() {
    close_workspace();
    {
        const std::scoped_lock lock(m_mutex);
        m_stop = true;
    }
    os::shut_down(m_socket.near.get());
    m_thread.join();
}

void event_loop::listen(os::descriptor out, os::descriptor err,
                        std::function<void(std::string_view)> on_error_text) {
    pipe_reader::listener to{
        [this](cell_id cell) -> transcript& { return transcript_of(cell); },
        [this](cell_id cell, const json& event) { on_event(0, cell, event); },
        [this, tell = std::move(on_error_text)](cell_id cell, stream where, std::string_view text) {
            on_text(cell, text);
            if (where == stream::err) {
                tell(text);
            }
        }};
    {
        const std::scoped_lock lock(m_mutex);
        m_own_output = std::make_unique<pipe_reader>(speaker{}, m_cell, m_marker, std::move(out),
                                                     std::move(err), std::move(to));
    }
    connect()(request::wake);
}

void event_loop::run() {
    std::vector<int> fds;
    std::unique_lock lock(m_mutex);
    while (!m_stop) {
        fds = {m_socket.near.get()};
        if (m_inherited_requests) {
            fds.push_back(m_inherited_requests.get());
        }
        if (m_own_output) {
            m_own_output->add_fds(fds);
        }
        if (m_workspace && m_workspace->guardian_socket() >= 0) {
            fds.push_back(m_workspace->guardian_socket());
        }
        for (const auto& [id, each] : m_workers) {
            each->output->add_fds(fds);
            each->process.add_fds(fds);
        }
        const auto timeout = patience();
        lock.unlock();
        const auto ready = os::wait_readable(fds, timeout);
        lock.lock();
        std::size_t bytes = 1;
        try {
            bytes = pump(&ready);
            if (clock::now() - m_published_at >= batch_time) {
                publish(false);
            }
        } catch (const std::exception& error) {
            // Out of memory or descriptors, say. The kernel holds somebody's work, and carries on.
            if (m_notices[error.what()].insert(0).second) {
                print(m_cell,
                      std::string("xspawn: some output may be lost: ") + error.what() + "\n");
            }
        }
        // Waking for each line would cost the writer more than the write does.
        constexpr std::size_t small_read = 8192;
        lock.unlock();
        if (bytes > 0) {
            os::wait_readable(m_socket.near.get(), bytes < small_read ? 1ms : 0ms);
        }
        lock.lock();
    }
}

std::chrono::milliseconds event_loop::patience() {
    if (std::ranges::any_of(m_workers,
                            [](auto& entry) { return entry.second->output->is_polling(); })) {
        return 2ms;
    }
    const bool soon =
        !m_cells_with_news.empty() || m_workers.has_failures_waiting() ||
        std::ranges::any_of(m_workers, [](const auto& entry) {
            return entry.second->process.is_stopping() || entry.second->output->has_unfinished();
        });
    if (soon) {
        return batch_time / 2;
    }
    const bool is_unguarded = m_workspace && m_workspace->guardian_socket() < 0;
    return m_workers.count_alive() > 0 || is_unguarded ? measure_time : os::forever;
}

std::size_t event_loop::pump(const std::vector<int>* ready) {
    const auto is_ready = [&](const auto& owner) {
        std::vector<int> fds;
        owner.add_fds(fds);
        return ready == nullptr || std::ranges::find_first_of(fds, *ready) != fds.end();
    };
    // The host's text first: what it printed before it started a worker comes before that one's.
    std::size_t bytes = m_own_output ? m_own_output->read() : 0;
    serve_waiting(m_socket.near.get());
    if (m_inherited_requests && !serve_waiting(m_inherited_requests.get())) {
        m_inherited_requests.close();
    }
    if (m_workspace) {
        m_workspace->keep_guarded();
    }
    const bool measure = clock::now() - m_measured_at >= measure_time;
    if (measure) {
        m_measured_at = clock::now();
        call_for_input();
    }
    for (auto& [id, each] : m_workers) {
        if (each->output->is_polling() || is_ready(*each->output)) {
            bytes += each->output->read();
        }
        if (measure || is_ready(each->process)) {
            observe(*each, measure);
        }
        each->process.continue_stop();
    }
    m_workers.remove_finished();
    return bytes;
}

// Returns false if the socket's other end has gone.
bool event_loop::serve_waiting(int socket) {
    constexpr int most_requests_at_once = 1000;
    for (int count = 0; count < most_requests_at_once && os::wait_readable(socket, 0ms); ++count) {
        try {
            auto request = hear(socket);
            if (!request) {
                return false;
            }
            serve(*request);
        } catch (const std::exception& error) {
            if (m_notices[error.what()].insert(0).second) {
                print(m_cell, std::string("xspawn: a request failed: ") + error.what() + "\n");
            }
        }
    }
    return true;
}

void event_loop::observe(worker_entry& each, bool measure) {
    each.process.observe(measure);
    if (!each.process.is_alive() && !std::exchange(each.is_drained, true)) {
        each.output->read();
        each.output->release_everything();
        transcript_of(each.output->cell()).remove_bars(each.output->who());
        for (auto& content : each.controls.disable_all()) {
            transcript_of(each.output->cell()).show("comm_msg", std::move(content));
        }
        auto track = each.process.track();
        track.has_ended = !each.process.status().was_ready(); // A pool's worker idles to the end.
        m_archive.add_track(std::move(track));
    }
}

void event_loop::publish(bool everything) {
    m_published_at = clock::now();
    for (auto& [id, each] : m_workers) {
        if (!each->output->has_unfinished()) {
            continue;
        }
        // Where others speak, half a line waits for its other half as long as that may come.
        if (everything && !each->process.is_busy()) {
            each->output->release_everything();
        } else if (!each->process.is_busy() || !is_crowded(each->output->cell())) {
            each->output->release_unfinished(clock::now() - unfinished_line_time);
        }
    }
    m_workers.print_failures(everything, [this](cell_id cell, std::string text) {
        transcript_of(cell).conclude(is_crowded(cell));
        print(cell, std::move(text));
    });
    // In this order: a peer that no longer counts as being at work has then been heard.
    std::map<cell_id, bool> crowded;
    for (const auto cell : std::exchange(m_cells_with_news, {})) {
        crowded[cell] = is_crowded(cell);
    }
    for (auto& [id, each] : m_workers) {
        if (!crowded.empty()) {
            each->output->read();
        }
    }
    for (const auto& [cell, has_crowd] : crowded) {
        // Workers that outlast their cell give the tail of their flood when they are done.
        auto& each = m_transcripts.at(cell);
        if (cell != m_cell && m_workers.busy_for(cell).empty()) {
            each.conclude(false);
        } else {
            each.flush(has_crowd);
        }
        if (each.has_curves_waiting()) {
            m_cells_with_news.insert(cell);
        }
    }
}

bool event_loop::is_crowded(cell_id cell) {
    return m_workers.busy_for(cell).size() > 1;
}

transcript& event_loop::transcript_of(cell_id cell) {
    m_cells_with_news.insert(cell);
    auto& found = m_transcripts.try_emplace(cell, cell, m_sink, m_options).first->second;
    if (found.bytes_waiting() > largest_batch) {
        found.flush(is_crowded(cell));
    }
    return found;
}

void event_loop::print(cell_id cell, std::string text) {
    transcript_of(cell).write({}, stream::err, std::move(text));
}

void event_loop::on_text(cell_id cell, std::string_view text) {
    // Known errors that reach us only as text, from a script or from a library's helper processes.
    for (const std::string sign :
         {"main process disappeared", "finished its bootstrapping phase"}) {
        if (text.find(sign) != text.npos &&
            m_notices[std::to_string(cell) + sign].insert(0).second) {
            const auto* first =
                diagnose::is_knock_on(sign) ? m_workers.first_failure(cell) : nullptr;
            print(cell,
                  "xspawn: " + diagnose::advice_for(sign).at(0) +
                      (first != nullptr ? " First, " + diagnose::headline(*first) + ".\n" : "\n"));
        }
    }
}

cell_id event_loop::begin_cell() {
    const std::scoped_lock lock(m_mutex);
    if (m_own_output) {
        m_own_output->read();
        m_own_output->switch_cell(m_last_cell + 1);
    }
    publish(false);
    forget_old_cells();
    return m_cell = ++m_last_cell;
}

void event_loop::forget_old_cells() {
    constexpr cell_id kept = 1024;
    constexpr std::size_t most_notices = 8192;
    if (m_last_cell % kept != 0) {
        return;
    }
    auto in_use = m_branches;
    in_use.insert(m_cells_with_news.begin(), m_cells_with_news.end());
    for (const auto& [id, each] : m_workers) {
        in_use.insert({each->process.status().cell(), each->output->cell()});
    }
    std::erase_if(m_transcripts, [&](const auto& entry) {
        return entry.first < m_last_cell - kept && !in_use.contains(entry.first);
    });
    m_sink.forget_cells(m_last_cell - kept, in_use);
    if (m_notices.size() > most_notices) {
        m_notices.clear();
    }
}

cell_id event_loop::branch() {
    const std::scoped_lock lock(m_mutex);
    pump(nullptr);
    publish(false);
    m_sink.continue_cell(m_cell, ++m_last_cell);
    m_branches.insert(m_last_cell);
    return m_last_cell;
}

void event_loop::record_with(cell_id cell, recorder to, const std::string& run) {
    const std::scoped_lock lock(m_mutex);
    pump(nullptr);
    transcript_of(cell).record_with(std::move(to), run);
}

void event_loop::belong_to(cell_id cell, const std::string& run, bool is_beside_others) {
    const std::scoped_lock lock(m_mutex);
    transcript_of(cell).belong_to(run, is_beside_others);
}

void event_loop::read_workers() {
    const std::scoped_lock lock(m_mutex);
    std::vector<int> fds;
    bool is_polling = false;
    for (const auto& [id, each] : m_workers) {
        each->output->add_fds(fds);
        is_polling = is_polling || each->output->is_polling();
    }
    const auto ready = fds.empty() ? fds : os::wait_readable(fds, 0ms);
    if (is_polling || !ready.empty()) {
        pump(&ready);
    }
    for (const auto& [id, each] : m_workers) {
        if (each->output->has_unfinished() && !each->process.is_busy()) {
            each->output->release_unfinished(clock::now());
        }
    }
}

void event_loop::drain() {
    const std::scoped_lock lock(m_mutex);
    pump(nullptr);
    publish(false);
}

void event_loop::end_cell() {
    const std::scoped_lock lock(m_mutex);
    pump(nullptr);
    publish(true);
    if (const auto found = m_transcripts.find(m_cell); found != m_transcripts.end()) {
        found->second.conclude(is_crowded(m_cell));
    }
}

void event_loop::close_workspace() {
    std::unique_ptr<workers::workspace> closing;
    const std::scoped_lock lock(m_mutex);
    m_closing = true;
    for (auto& [id, each] : m_workers) {
        each->process.expect_end();
    }
    closing = std::move(m_workspace);
}

} // namespace xspawn::relay
