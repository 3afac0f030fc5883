// The requests that change something, and the events. messages.hpp says what each means.

#include "os/process.hpp"
#include "relay/event_loop.hpp"

#include <fmt/format.h>

namespace xspawn::relay {

void event_loop::serve(received& request) {
    json reply;
    try {
        m_serving = &request;
        reply["value"] = m_requests(request.fields);
    } catch (const worker_limit& error) {
        reply = {{"limit", error.what()}};
    } catch (const std::exception& error) {
        reply = {{"error", error.what()}};
    }
    m_serving = nullptr;
    answer(request, reply);
}

void event_loop::serve_workspace() {
    m_requests.on(request::wake, [] {});
    m_requests.on(request::open, [this](const std::string& guardian) {
        if (m_closing) {
            throw std::runtime_error("the kernel is shutting down");
        }
        if (!m_workspace) {
            os::raise_descriptor_limit();
            m_workspace = std::make_unique<workers::workspace>(guardian);
            m_options.folder = m_workspace->folder();
        }
        return workspace_info{m_workspace->id(), m_options.folder.string(),
                              m_workspace->value_folders()};
    });
    m_requests.on(request::configure, [this](bool labels, std::size_t cap, std::size_t workers) {
        m_options.labels = labels;
        m_options.cap = cap;
        m_most_workers = workers;
    });
    m_requests.on(request::interrupt, [this] { return interrupt(); });
    m_requests.on(request::foresee_end, [this] {
        foresee_end();
        return true;
    });
    m_requests.on(request::is_ending, [this] { return m_is_ending; });
    m_requests.on(request::shut_down, [this] {
        foresee_end();
        if (m_workspace) {
            m_workspace->take_stock();
        }
        for (auto& [id, each] : m_workers) {
            if (each->process.is_busy()) {
                each->process.stop(workers::shutdown_steps, std::nullopt);
            }
        }
        return m_closing = true;
    });
    m_requests.on(request::post, [this](cell_id at, const json& what) { on_event(0, at, what); });
    m_requests.on(request::add_cell,
                  [this](const auto&... all) { m_options.forks.add_cell(all...); });
    m_requests.on(request::mark_changed,
                  [this](const std::string& name) { m_changed_globals.insert(name); });
    m_requests.on(request::was_changed,
                  [this](const std::string& name) { return m_changed_globals.erase(name) > 0; });
    m_requests.on(request::learn, [this](const std::vector<std::string>& modules) {
        std::set known(m_learned.begin(), m_learned.end());
        std::ranges::copy_if(modules, std::back_inserter(m_learned),
                             [&](const auto& name) { return known.insert(name).second; });
    });
    m_requests.on(request::learned, [this](std::size_t since) {
        const auto rest = std::span(m_learned).subspan(std::min(since, m_learned.size()));
        return std::vector(rest.begin(), rest.end());
    });
}

cell_id event_loop::interrupt() {
    const cell_id cell = m_cell;
    m_cancelled.push_back(cell);
    if (m_cancelled.size() > workers::status_page::cancellations_kept) {
        m_cancelled.pop_front();
    }
    for (auto& [id, each] : m_workers) {
        each->process.status().cancel(cell);
    }
    for (auto* each : m_workers.busy_for(cell)) {
        const std::span<const workers::stop_step> steps = workers::interrupt_steps;
        each->process.stop(each->process.is_persistent() ? steps.first(1) : steps, cell);
    }
    transcript_of(cell).conclude(is_crowded(cell));
    m_sink.continue_cell(cell, ++m_last_cell);
    if (m_own_output) {
        m_own_output->switch_cell(m_last_cell);
    }
    return m_cell = m_last_cell;
}

int event_loop::enrol(const workers::worker_identity& who, cell_id cell, bool is_awaited) {
    if (m_closing || !m_workspace) {
        throw std::runtime_error("the kernel is shutting down");
    }
    if (m_workers.count_alive() >= m_most_workers) {
        throw worker_limit(fmt::format(
            "this kernel already has {} live workers, which is its limit.", m_most_workers));
    }
    const int id = ++m_last_id;
    add_worker(id, who, cell, m_serving->fds).is_awaited = is_awaited;
    return id;
}

worker_entry& event_loop::add_worker(int id, const workers::worker_identity& who, cell_id cell,
                                     std::vector<os::descriptor>& fds) {
    constexpr std::size_t channels = 5;
    std::vector<os::descriptor> for_heir;
    for (std::size_t at = 0; at < channels && m_heirs.contains(cell); ++at) {
        for_heir.push_back(os::duplicate(fds.at(at).get()));
    }
    workers::worker process(who, fds.at(3).get(), std::move(fds.at(2)), m_options.forks);
    for (const auto cancelled : m_cancelled) {
        process.status().cancel(cancelled);
    }
    m_workspace->guard(who.pid, fds.at(0).get());
    pipe_reader::listener to{
        [this](cell_id at) -> transcript& { return transcript_of(at); },
        [this, id](cell_id at, const json& event) { on_event(id, at, event); },
        [this](cell_id at, stream, std::string_view text) { on_text(at, text); },
        // What the host printed before it handed over a task comes before that task's output.
        [this] {
            if (m_own_output) {
                m_own_output->read();
            }
        }};
    auto output =
        std::make_unique<pipe_reader>(speaker{id, who.label, who.has_peers}, cell, m_marker,
                                      std::move(fds.at(0)), std::move(fds.at(1)), to);
    output->add_ring(fds.at(4).get());
    auto& added = m_workers.add(id, std::move(process), std::move(output));
    added.for_heir = std::move(for_heir);
    return added;
}

void event_loop::serve_owners() {
    m_requests.on(request::enrol, [this](const auto&... all) { return enrol(all...); });
    m_requests.on(request::set_awaited, [this](const worker_ids& ids, bool is_awaited) {
        for (auto* each : m_workers.find(ids)) {
            each->is_awaited = is_awaited;
        }
    });
    m_requests.on(request::reaped, [this](int id, int exit_code) {
        for (auto* each : m_workers.find({id})) {
            each->reported &= !each->process.has_unknown_exit();
            each->process.note_exit(exit_code);
            observe(*each, false);
        }
    });
    m_requests.on(request::forget, [this](int id) {
        for (auto* each : m_workers.find({id})) {
            each->forgotten = true;
            each->is_awaited = false;
        }
    });
    m_requests.on(request::expect_end, [this](int id) {
        for (auto* each : m_workers.find({id})) {
            observe(*each, true); // If it has died already, that was not our doing.
            if (each->process.is_alive()) {
                each->process.expect_end();
            }
        }
        return true;
    });
    m_requests.on(request::stop, [this](const worker_ids& ids, bool gently) {
        for (auto* each : m_workers.find(ids)) {
            observe(*each, true);
            each->process.stop_rank(gently);
        }
        return true;
    });
    m_requests.on(request::wind_down, [this](int id, std::int64_t stop_at) {
        const auto& status = m_workers.find({id}).at(0)->process.status();
        status.stop_at() = stop_at;
        return status.questions().load();
    });
    m_requests.on(request::report, [this](const worker_ids& ids, bool any_exit) {
        const auto group = m_workers.find(ids);
        for (auto* each : group) {
            each->output->read();
            observe(*each, true);
        }
        const auto failures = worker_table::take_failures(group, any_exit);
        if (failures.empty()) {
            return std::optional<diagnose::cause>();
        }
        m_workers.remember(group.front()->process.status().cell(), failures.front());
        return std::optional(diagnose::first_cause(failures));
    });
}

void event_loop::serve_events() {
    // Handlers get the sender, which is null unless it is a worker, and the cell.
    using sender = worker_entry*;
    const auto who = [](sender from) { return from != nullptr ? from->output->who() : speaker{}; };
    m_events.on(event::show, [=, this](sender from, cell_id at, const auto& type, json content) {
        if (from != nullptr) {
            from->output->release_unfinished(clock::now());
            from->controls.note(type, content);
        }
        transcript_of(at).show(type, std::move(content), who(from));
    });
    m_events.on(event::say, [this](sender, cell_id at, const auto& text) { print(at, text); });
    m_events.on(event::notice, [=, this](sender from, cell_id at, const auto& key, const auto& text,
                                         std::size_t quorum) {
        auto& ids = m_notices[key];
        if (ids.size() < quorum && ids.insert(who(from).id).second && ids.size() == quorum) {
            print(at, text);
        }
    });
    m_events.on(event::bar, [=, this](sender from, cell_id at, const auto&... all) {
        transcript_of(at).draw_bar(who(from), all...);
    });
    m_events.on(event::progress, [this](sender, cell_id at, const auto&... all) {
        transcript_of(at).draw_progress(all...);
    });
    m_events.on(event::metrics, [=, this](sender from, cell_id at, const auto&... all) {
        transcript_of(at).add_metrics(who(from), {all...});
    });
    m_events.on(event::gpu_memory, [this](sender from, cell_id, const auto& bytes) {
        (from != nullptr ? from->gpu_memory : m_gpu_memory) = bytes;
    });
    m_events.on(event::error, [](sender from, cell_id, const auto&... all) {
        from != nullptr ? from->process.note_error(all...) : void();
    });
    m_events.on(event::exiting, [](sender from, cell_id, const auto& frames) {
        from != nullptr ? from->process.note_exiting(frames) : void();
    });
    m_events.on(event::crowd, [this](sender, cell_id at) { transcript_of(at).expect_crowd(); });
    m_events.on(event::position, [](sender from, cell_id, const auto&... all) {
        from != nullptr ? from->process.note_answer(all...) : void();
    });
}

void event_loop::on_event(int id, cell_id cell, const json& event) try {
    const auto found = m_workers.find({id});
    m_events(event, found.empty() ? nullptr : found.front(), cell);
} catch (const json::exception& error) {
    print(cell, std::string("xspawn: a worker sent a malformed event: ") + error.what() + "\n");
}

} // namespace xspawn::relay
