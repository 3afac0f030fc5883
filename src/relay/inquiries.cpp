// The requests that look at workers without changing them, and those of a worker's debugger.

#include "os/process.hpp"
#include "relay/hub.hpp"

namespace xspawn::relay {

using supervise::record;

struct hub::inquiry_handlers {
    static json row_of(hub& self, member& each) {
        constexpr std::array states{"starting", "idle", "working", "leaving"};
        self.watch(each, true);
        const auto& process = each.process;
        return {{"id", each.output->who().id},
                {"pid", process.identity().pid},
                {"label", process.identity().label},
                {"role", process.identity().role},
                {"why_cold", process.identity().why_cold},
                {"cell", process.board().cell()},
                {"state", states.at(static_cast<std::size_t>(process.board().state()))},
                {"busy", process.is_busy()},
                {"cpu_seconds", process.facts().cpu_seconds},
                {"memory", process.facts().resident_bytes}};
    }

    static json list(hub& self, record& /*request*/) {
        auto rows = json::array();
        for (auto& [id, each] : self.m_roster) {
            if (auto row = row_of(self, *each); each->process.is_alive()) {
                rows.push_back(std::move(row));
            }
        }
        return rows;
    }

    // What src/launch/watch.hpp needs. The stacks are the answers to the last inspection. A worker
    // whose native code holds Python's lock is asked by a signal, but only if the caller "insists".
    static json inspect(hub& self, record& request) {
        auto rows = json::array();
        for (auto* each : self.named(request)) {
            auto& process = each->process;
            auto row = row_of(self, *each);
            const auto seen = process.sighting();
            row.update({{"utterances", each->output->utterances()},
                        {"has_run", process.has_run()},
                        {"is_debugged", self.m_prompt.has_value()},
                        {"frames", seen.frames.value_or(diagnose::stack{})}});
            rows.push_back(std::move(row));
            if (!seen.frames && request.fields.at("insists")) {
                process.probe_by_signal();
            } else if (process.is_busy()) {
                process.probe();
            }
        }
        return rows;
    }

    static json probe(hub& self, record& request) {
        for (auto* each : self.named(request)) {
            if (request.fields.at("by_signal")) {
                each->process.probe_by_signal();
            } else {
                each->process.probe();
            }
        }
        return {};
    }

    static json answered(hub& self, record& request) {
        return std::ranges::all_of(self.named(request),
                                   [](auto* each) { return each->process.has_answered(); });
    }

    static json sightings(hub& self, record& request) {
        std::vector<diagnose::sighting> seen;
        for (auto* each : self.named(request)) {
            if (each->process.is_alive()) {
                seen.push_back(each->process.sighting());
            }
        }
        return diagnose::report(seen);
    }

    // The first named worker's "failure" and what it is "unwinding", as far as it has either.
    static json failure(hub& self, record& request) {
        auto& each = *self.named(request).at(0);
        each.output->read();
        self.watch(each, false);
        auto found = json::object();
        if (const auto what = each.process.failure(false)) {
            found["failure"] = *what;
        } else if (const auto& handled = each.process.unwinding()) {
            found["unwinding"] = *handled;
        }
        return found;
    }

    static json post_mortem(hub& self, record& request) {
        return self.m_archive.post_mortem(request.fields.at("worker"));
    }

    static json timeline(hub& self, record& /*request*/) {
        std::vector<diagnose::track> living;
        for (auto& [id, each] : self.m_roster) {
            self.watch(*each, false);
            if (each->process.is_alive()) {
                living.push_back(each->process.track());
            }
        }
        const auto tracks = self.m_archive.last_run(std::move(living));
        if (tracks.empty()) {
            return {};
        }
        return {{"cell", tracks.front().marks.front().cell},
                {"text", diagnose::timeline_text(tracks)},
                {"html", diagnose::timeline_html(tracks)}};
    }

    // The host has, or no longer has, a handler for the prompt signal.
    static json attend(hub& self, record& request) {
        self.m_host_takes_prompts = request.fields.at("attends");
        return {};
    }

    // Workers take turns by a lock of their own. The answer is {"line": TEXT} or {"refusal": WHY}.
    static json prompt(hub& self, record& request) {
        if (!self.m_host_takes_prompts) {
            return {{"refusal", "no input"}};
        }
        self.m_prompt = record{request.fields, std::exchange(request.fds, {})};
        self.m_prompt_is_taken = false;
        self.call_for_input();
        return {};
    }

    // The waiting prompt's fields. If it is "taken", the host owes an answer.
    static json waiting_prompt(hub& self, record& request) {
        if (self.m_prompt && os::wait_readable(self.m_prompt->fds.back().get(), {})) {
            self.m_prompt.reset(); // Its worker has gone.
        }
        if (!self.m_prompt || self.m_prompt_is_taken) {
            return {};
        }
        self.m_prompt_is_taken = request.fields.at("taken");
        return self.m_prompt->fields;
    }

    static json answer_prompt(hub& self, record& request) {
        if (self.m_prompt && self.m_prompt_is_taken) {
            supervise::answer(*self.m_prompt, {{"value", request.fields.at("answer")}});
            self.m_prompt.reset();
        }
        return {};
    }
};

const std::map<std::string, hub::handler>& hub::inquiries() {
    using handlers = inquiry_handlers;
    static const std::map<std::string, handler> table = {
        {"list", handlers::list},
        {"inspect", handlers::inspect},
        {"probe", handlers::probe},
        {"answered", handlers::answered},
        {"sightings", handlers::sightings},
        {"failure", handlers::failure},
        {"post_mortem", handlers::post_mortem},
        {"timeline", handlers::timeline},
        {"attend", handlers::attend},
        {"prompt", handlers::prompt},
        {"waiting_prompt", handlers::waiting_prompt},
        {"answer_prompt", handlers::answer_prompt}};
    return table;
}

// Again and again, since the host can ask its user only while a cell runs.
void hub::call_for_input() {
    if (m_prompt && !m_prompt_is_taken && m_host_takes_prompts) {
        os::signal_main_thread(os::prompt_signal());
    }
}

} // namespace xspawn::relay
