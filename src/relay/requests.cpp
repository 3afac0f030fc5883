// What owners ask of the hub over the link, and what workers tell it through their pipes.

#include "diagnose/style.hpp"
#include "os/process.hpp"
#include "relay/hub.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace xspawn::relay {

using supervise::record;

// Each takes the request and returns the answer. Most name their workers in "ids".
struct hub::request_handlers {
    static json wake(hub& /*self*/, record& /*request*/) { return {}; }

    // Makes the session's folders and starts its guardian.
    static json open(hub& self, record& request) {
        if (self.m_closing) {
            throw std::runtime_error("the kernel is shutting down");
        }
        if (!self.m_workspace) {
            os::raise_descriptor_limit();
            self.m_workspace =
                std::make_unique<supervise::workspace>(request.fields.at("guardian"));
            self.m_options.folder = self.m_workspace->folder();
        }
        return {{"token", self.m_workspace->token()},
                {"folder", self.m_workspace->folder()},
                {"value_folders", self.m_workspace->value_folders()}};
    }

    static json configure(hub& self, record& request) {
        self.m_options.labels = request.fields.at("labels");
        self.m_options.cap = request.fields.at("output_cap");
        self.m_most_workers = request.fields.at("max_workers");
        return {};
    }

    // With the worker's stdout, stderr, line, board and shortcut as descriptors.
    static json enrol(hub& self, record& request) {
        const auto& fields = request.fields;
        if (self.m_closing || !self.m_workspace) {
            throw std::runtime_error("the kernel is shutting down");
        }
        if (self.m_roster.count_alive() >= self.m_most_workers) {
            throw std::runtime_error(fmt::format(
                "this kernel already has {} live workers, which is its limit. Does a worker start "
                "workers that do the same, without end? If you do need more, use "
                "`%xspawn config max_workers N` or set XSPAWN_MAX_WORKERS.",
                self.m_most_workers));
        }
        const int id = ++self.m_last_id;
        const cell_id cell = fields.at("cell");
        supervise::worker process(
            {fields.at("pid"), fields.at("label"), fields.at("role"), fields.at("why_cold")},
            request.fds.at(3).get(), std::move(request.fds.at(2)), self.m_fork_frames);
        for (const auto cancelled : self.m_cancelled) {
            process.board().cancel(cancelled);
        }
        self.m_workspace->guard(fields.at("pid"), request.fds.at(0).get());
        source::listener to{
            [&self](cell_id at) -> transcript& { return self.transcript_of(at); },
            [&self, id](cell_id at, const json& event) { self.on_event(id, at, event); },
            [&self](cell_id at, stream, std::string_view text) { self.on_text(at, text); }};
        auto output = std::make_unique<source>(speaker{id, fields.at("label")}, cell, self.m_token,
                                               std::move(request.fds.at(0)),
                                               std::move(request.fds.at(1)), std::move(to));
        output->add_shortcut(request.fds.at(4).get());
        self.m_roster.add(id, std::move(process), std::move(output)).claimed = fields.at("claimed");
        return id;
    }

    static json add_cell(hub& self, record& request) {
        const auto& fields = request.fields;
        self.m_fork_frames.add_cell(fields.at("file"), fields.at("label"),
                                    fields.at("source").get<std::string>());
        return {};
    }

    static json reaped(hub& self, record& request) {
        for (auto* each : self.named(request)) {
            each->process.note_exit(request.fields.at("exit_code"));
            self.watch(*each, false);
        }
        return {};
    }

    static json expect_end(hub& self, record& request) {
        for (auto* each : self.named(request)) {
            self.watch(*each, true); // If it has died already, that was not our doing.
            if (each->process.is_alive()) {
                each->process.expect_end();
            }
        }
        return {};
    }

    static json claim(hub& self, record& request) {
        for (auto* each : self.named(request)) {
            each->claimed = request.fields.at("claimed");
        }
        return {};
    }

    static json forget(hub& self, record& request) {
        for (auto* each : self.named(request)) {
            each->forgotten = true;
            each->claimed = false;
        }
        return {};
    }

    // The report on these workers' failures, for the caller to raise.
    static json report(hub& self, record& request) {
        const auto group = self.named(request);
        for (auto* each : group) {
            each->output->read();
            self.watch(*each, true);
        }
        const auto failures = roster::take_failures(group, request.fields.at("any_exit"));
        const bool stopped =
            std::ranges::any_of(group, [](auto* each) { return each->process.was_stopped(); });
        if (failures.empty()) {
            return {{"text", ""}, {"stopped", stopped}};
        }
        const auto& first = failures.front();
        self.m_roster.remember(group.front()->process.board().cell(), first);
        auto found = diagnose::verdict(failures);
        found["stopped"] = stopped;
        return found;
    }

    static json stop(hub& self, record& request) {
        for (auto* each : self.named(request)) {
            self.watch(*each, true);
            each->process.stop(supervise::rank_steps, std::nullopt);
        }
        return {};
    }

    // From a process that has no pipe to the relay.
    static json event(hub& self, record& request) {
        self.on_event(0, request.fields.at("cell"), request.fields);
        return {};
    }

    // Ends the running cell's work. What the cell does from here on counts as a new cell.
    static json interrupt(hub& self, record& /*request*/) {
        const cell_id cell = self.m_cell;
        self.m_cancelled.push_back(cell);
        if (self.m_cancelled.size() > supervise::board::cancellations_kept) {
            self.m_cancelled.pop_front();
        }
        for (auto& [id, each] : self.m_roster) {
            each->process.board().cancel(cell);
        }
        for (auto* each : self.m_roster.busy_for(cell)) {
            const std::span<const supervise::stop_step> steps = supervise::interrupt_steps;
            each->process.stop(each->process.is_persistent() ? steps.first(1) : steps, cell);
        }
        self.transcript_of(cell).conclude(self.is_crowded(cell));
        self.m_sink.continue_cell(cell, cell + 1);
        if (self.m_own_output) {
            self.m_own_output->switch_cell(cell + 1);
        }
        return ++self.m_cell;
    }

    // Idle workers are left for their pools to end, so that exit handlers find things in order.
    static json shut_down(hub& self, record& /*request*/) {
        self.m_closing = true;
        if (self.m_workspace) {
            self.m_workspace->take_stock();
        }
        for (auto& [id, each] : self.m_roster) {
            if (each->process.is_busy()) {
                each->process.stop(supervise::shutdown_steps, std::nullopt);
            }
        }
        return {};
    }

    // The modules that workers have imported, from position "since" on.
    static json learned(hub& self, record& request) {
        const auto since =
            std::min(request.fields.at("since").get<std::size_t>(), self.m_learned.size());
        const auto rest = std::span(self.m_learned).subspan(since);
        return std::vector(rest.begin(), rest.end());
    }

    static json learn(hub& self, record& request) {
        std::set known(self.m_learned.begin(), self.m_learned.end());
        for (const std::string name : request.fields.at("modules")) {
            if (known.insert(name).second) {
                self.m_learned.push_back(name);
            }
        }
        return {};
    }
};

std::vector<member*> hub::named(const record& request) {
    return m_roster.find(request.fields.at("ids").get<std::vector<int>>());
}

void hub::serve(record& request) {
    using handlers = request_handlers;
    static const std::map<std::string, handler> table = {
        {"wake", handlers::wake},           {"open", handlers::open},
        {"configure", handlers::configure}, {"enrol", handlers::enrol},
        {"reaped", handlers::reaped},       {"expect_end", handlers::expect_end},
        {"claim", handlers::claim},         {"forget", handlers::forget},
        {"report", handlers::report},       {"stop", handlers::stop},
        {"event", handlers::event},         {"interrupt", handlers::interrupt},
        {"shut_down", handlers::shut_down}, {"learned", handlers::learned},
        {"learn", handlers::learn},         {"add_cell", handlers::add_cell}};
    json reply;
    try {
        const std::string op = request.fields.at("op");
        reply["value"] = (table.contains(op) ? table : inquiries()).at(op)(*this, request);
    } catch (const std::exception& error) {
        reply = {{"error", error.what()}};
    }
    supervise::answer(request, reply);
}

void hub::on_event(int id, cell_id cell, const json& event) try {
    const std::string kind = event.at("event");
    const auto found = m_roster.find({id});
    member* from = found.empty() ? nullptr : found.front();
    const auto who = from != nullptr ? from->output->who() : speaker{};
    if (kind == "show") {
        if (from != nullptr) {
            from->output->release_unfinished(clock::now());
        }
        transcript_of(cell).show(event.at("type"), event.at("content"));
    } else if (kind == "print") {
        print(cell, event.at("text"));
    } else if (kind == "bar") {
        transcript_of(cell).draw_bar(who, event.at("bar"), event.at("text"));
    } else if (kind == "notice") {
        // Printed once, when as many workers as it asks for have given it.
        auto& givers = m_notices[event.at("key")];
        if (givers.size() < event.at("quorum") && givers.insert(id).second &&
            givers.size() == event.at("quorum")) {
            print(cell, event.at("text"));
        }
    } else if (kind == "error" && from != nullptr) {
        from->process.note_error(event.at("trace"), event.at("time"));
    } else if (kind == "post_mortem") {
        m_archive.add_exception(cell, who.label, event);
    } else if (kind == "answer" && from != nullptr) {
        const auto& handling = event.at("handling");
        from->process.note_answer(
            event.at("frames"),
            handling.is_null() ? std::nullopt : std::optional(handling.get<diagnose::trace>()),
            event.at("time"), event.at("has_run"));
    }
} catch (const json::exception& error) {
    print(cell, std::string("xspawn: a worker sent a malformed event: ") + error.what() + "\n");
}

} // namespace xspawn::relay
