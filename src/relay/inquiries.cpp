// The requests that look at workers without changing them, and those of a worker's debugger.

#include "base/style.hpp"
#include "os/process.hpp"
#include "relay/event_loop.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace xspawn::relay {

worker_row event_loop::row_of(worker_entry& each) {
    constexpr std::array states{"starting", "idle", "working", "leaving"};
    observe(each, true);
    const auto& process = each.process;
    return {each.output->who().id,
            process.identity(),
            process.status().cell(),
            states.at(static_cast<std::size_t>(process.status().state())),
            process.is_busy(),
            process.facts().cpu_seconds,
            process.facts().resident_bytes,
            each.output->output_count(),
            m_prompt || has_debugged_worker(),
            process.has_run(),
            process.stack_sample().frames.value_or(diagnose::stack{}),
            process.track().totals,
            process.wait()};
}

std::string event_loop::gpu_holders(const std::string& uuid) {
    std::vector<std::string> holders;
    const auto add = [&](const std::string& who, const auto& held) {
        if (const auto found = held.find(uuid); found != held.end()) {
            holders.push_back(fmt::format("{} holds {}", who, byte_size(found->second)));
        }
    };
    add("the kernel itself", m_gpu_memory);
    for (auto& [id, each] : m_workers) {
        if (const auto& one = each->process; one.is_alive() && !one.is_busy()) {
            add(fmt::format("the idle {} (pid {})", one.identity().label, one.identity().pid),
                each->gpu_memory);
        }
    }
    return holders.empty()
               ? ""
               : fmt::format("{}, and each a CUDA context too. Delete such tensors and call "
                             "torch.cuda.empty_cache() there, close the pool or use `%ranks stop`.",
                             fmt::join(holders, ", "));
}

void event_loop::serve_inquiries() {
    m_requests.on(request::gpu_holders, [this](const auto& uuid) { return gpu_holders(uuid); });
    m_requests.on(request::list, [this] {
        std::vector<worker_row> rows;
        for (auto& [id, each] : m_workers) {
            if (auto row = row_of(*each); each->process.is_alive()) {
                rows.push_back(std::move(row));
            }
        }
        return rows;
    });
    m_requests.on(request::inspect, [this](const worker_ids& ids, bool insists) {
        std::vector<worker_row> rows;
        for (auto* each : m_workers.find(ids)) {
            rows.push_back(row_of(*each));
            if (insists && !each->process.stack_sample().frames) {
                each->process.probe_by_signal();
            } else if (each->process.is_busy()) {
                each->process.probe();
            }
        }
        return rows;
    });
    m_requests.on(request::probe, [this](const worker_ids& ids, bool by_signal) {
        for (auto* each : m_workers.find(ids)) {
            by_signal ? each->process.probe_by_signal() : each->process.probe();
        }
    });
    m_requests.on(request::answered, [this](const worker_ids& ids) {
        return std::ranges::all_of(m_workers.find(ids),
                                   [](auto* each) { return each->process.has_answered(); });
    });
    m_requests.on(request::stacks, [this](const worker_ids& ids, bool brief) {
        std::vector<diagnose::stack_sample> seen;
        for (auto* each : m_workers.find(ids)) {
            if (!each->process.is_alive()) {
                continue;
            }
            auto& frames = seen.emplace_back(each->process.stack_sample()).frames;
            if (brief && frames && each->process.identity().role == "rank" &&
                each->process.has_run() && !diagnose::waits_for_peers(*frames)) {
                frames = diagnose::users_frame_of(*frames);
            }
        }
        return diagnose::report(seen);
    });
    m_requests.on(request::failure, [this](int id, bool any_exit) {
        auto& each = *m_workers.find({id}).at(0);
        each.output->read();
        observe(each, false);
        const auto what = each.process.failure(any_exit);
        return request::failures(what, what ? std::nullopt : each.process.unwinding());
    });
    m_requests.on(request::timeline, [this]() -> decltype(request::timeline)::reply {
        std::vector<diagnose::track> living;
        for (auto& [id, each] : m_workers) {
            observe(*each, false);
            if (each->process.is_alive()) {
                living.push_back(each->process.track());
            }
        }
        const auto tracks = m_archive.last_run(std::move(living));
        if (tracks.empty()) {
            return std::nullopt;
        }
        return std::tuple(tracks.front().marks.front().cell, diagnose::timeline_text(tracks),
                          diagnose::timeline_html(tracks));
    });
}

bool event_loop::has_debugged_worker() const {
    return m_debugged && !os::wait_readable(m_debugged.get(), {});
}

os::descriptor event_loop::debugged_worker() {
    const std::scoped_lock lock(m_mutex);
    return has_debugged_worker() ? os::duplicate(m_debugged.get()) : os::descriptor();
}

// Workers take turns by a lock of their own.
void event_loop::serve_prompts() {
    using request::prompt_for;
    m_requests.on(request::offer_debugging, [this] {
        m_debugged = std::move(m_serving->fds.at(0));
        return true;
    });
    m_requests.on(request::attend, [this](bool attends) { return m_host_takes_prompts = attends; });
    m_requests.on(request::prompt, [this](const prompt_for& /*read later*/) {
        if (m_host_takes_prompts) { // Without its descriptors, the request is not answered yet.
            m_prompt = received{m_serving->fields, std::exchange(m_serving->fds, {})};
            m_prompt_is_taken = false;
            call_for_input();
        }
        return std::nullopt;
    });
    m_requests.on(request::waiting_prompt, [this](bool taken) -> std::optional<prompt_for> {
        if (m_prompt && os::wait_readable(m_prompt->fds.back().get(), {})) {
            m_prompt.reset(); // Its worker has gone.
        }
        if (!m_prompt || m_prompt_is_taken) {
            return std::nullopt;
        }
        m_prompt_is_taken = taken;
        return std::get<0>(request::prompt.read(m_prompt->fields));
    });
    m_requests.on(request::answer_prompt, [this](const std::optional<std::string>& typed) {
        if (m_prompt && m_prompt_is_taken) {
            answer(*m_prompt, {{"value", typed}});
            m_prompt.reset();
        }
    });
}

// Again and again, since the host can ask its user only while a cell runs.
void event_loop::call_for_input() {
    if (m_prompt && !m_prompt_is_taken && m_host_takes_prompts) {
        os::signal_main_thread(os::prompt_signal());
    }
}

} // namespace xspawn::relay
