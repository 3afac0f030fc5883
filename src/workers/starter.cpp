#include "workers/starter.hpp"

#include "os/survey.hpp"
#include "workers/forking_starter.hpp"
#include "workers/ready_starter.hpp"

#include <algorithm>

namespace xspawn::workers {
namespace {

// Each costs a new template, and dozens of a package's modules may lead to the same one.
constexpr int most_unsafe_imports = 3;

bool is_within(const std::string& module, const std::string& package) {
    return (module + ".").starts_with(package + ".");
}

int spawn_interpreter(const conditions& wanted, const char* role, int out, int err, int socket) {
    const auto null = os::open_null();
    os::command command{wanted.command, wanted.variables, {null.get(), out, err, socket}, true};
    command.arguments.emplace_back(role);
    return os::spawn(command);
}

// What a template that has not reported yet will have been made from.
template_origin expected_of(const conditions& wanted, const conditions& now) {
    template_origin made;
    made.command = wanted.command;
    made.traits = os::inherited_traits();
    made.at_start = made.after_imports = wanted.variables;
    // The owner's imports may have added these, and then so will the template's.
    made.after_imports.insert(now.variables.begin(), now.variables.end());
    return made;
}

} // namespace

std::unique_ptr<starter> starter::make() {
    if (os::can_adopt()) {
        return std::make_unique<forking_starter>();
    }
    return std::make_unique<ready_starter>();
}

started_worker starter::start(const conditions& wanted, int out, int err, std::string why_cold,
                              std::int64_t cell, const offered_values& values) {
    const std::scoped_lock lock(m_mutex);
    poll();
    auto worker = why_cold.empty() ? start_warm({wanted, out, err, cell, values})
                                   : started_worker{.why_cold = std::move(why_cold)};
    if (!worker.why_cold.empty()) {
        auto sockets = os::make_packet_sockets();
        worker.pid = spawn_interpreter(wanted, "worker", out, err, sockets.far.get());
        worker.socket = std::move(sockets.near);
    }
    return worker;
}

void starter::warm(const conditions& wanted, const std::vector<std::string>& modules,
                   template_limits limits) {
    const std::scoped_lock lock(m_mutex);
    m_modules = modules;
    m_limits = limits;
    poll();
    prepare_for(wanted);
}

json starter::describe() {
    const std::scoped_lock lock(m_mutex);
    poll();
    auto left_out = m_for_workers.left_out;
    left_out.insert(m_for_ranks.left_out.begin(), m_for_ranks.left_out.end());
    return {{"templates", list_templates()}, {"left_out", left_out}};
}

std::unique_ptr<warm_template> starter::new_template(const conditions& wanted) {
    auto sockets = os::make_packet_sockets();
    const auto null = os::open_null();
    const int pid =
        spawn_interpreter(wanted, "template", null.get(), null.get(), sockets.far.get());
    return std::make_unique<warm_template>(pid, std::move(sockets.near));
}

started_worker starter::start_from(warm_template& source, const request& asked,
                                   const warm_template::side_work& meanwhile) {
    if (auto worker = source.give_worker(asked.out, asked.err, meanwhile)) {
        return {worker->pid, std::move(worker->socket), {}};
    }
    return {.why_cold = "the template had gone"};
}

std::string starter::mismatch_of(const warm_template* source, const conditions& made_for,
                                 const conditions& wanted) {
    return source != nullptr && source->has_reported()
               ? mismatch(source->made(), wanted)
               : mismatch(expected_of(made_for, wanted), wanted);
}

json starter::row_of(const warm_template& one, bool is_ready, bool has_values) {
    const auto facts = os::facts_of(one.pid()).value_or(os::process_facts{});
    return {{"pid", one.pid()},
            {"ready", is_ready},
            {"has_values", has_values},
            {"cpu_seconds", facts.cpu_seconds},
            {"memory", facts.resident_bytes}};
}

std::vector<std::string> starter::missing(const conditions& wanted, const warm_template* present) {
    const auto& [left_out, untried] = exclusions_of(wanted);
    std::vector<std::string> names;
    for (const auto& name : m_modules) {
        const auto covers = [&](const auto& entry) { return is_within(name, entry.first); };
        if (std::ranges::none_of(left_out, covers) && !untried.contains(name) &&
            (present == nullptr || !present->modules().contains(name))) {
            names.push_back(name);
        }
    }
    return names;
}

bool starter::can_share_template() const {
    return std::ranges::none_of(m_for_ranks.left_out, [](const auto& entry) {
        return entry.second.ends_with(differs_between_ranks);
    });
}

bool starter::note_end(const conditions& wanted, const warm_template& ended) {
    const auto& name = ended.unsafe_module();
    const auto& why = ended.why_unsafe();
    // One death may have been somebody's kill.
    if (!name.empty() && (!why.empty() || !m_suspects.insert(name).second)) {
        leave_out(exclusions_of(wanted), name, why.empty() ? "ends the interpreter" : why);
    }
    return !name.empty();
}

void starter::leave_out(exclusions& from, const std::string& unsafe_module,
                        const std::string& why) {
    from.left_out[unsafe_module] = why;
    const auto package = unsafe_module.substr(0, unsafe_module.find('.'));
    const auto is_of_package = [&](const auto& entry) { return is_within(entry.first, package); };
    if (std::ranges::count_if(from.left_out, is_of_package) < most_unsafe_imports) {
        return;
    }
    // Those before it have just been imported without harm.
    bool is_later = false;
    for (const auto& name : m_modules) {
        if (is_within(name, unsafe_module)) {
            is_later = true;
        } else if (is_later && name.starts_with(package + ".")) {
            from.untried.insert(name);
            from.left_out["untried parts of " + package] = "has too many unsafe imports";
        }
    }
}

} // namespace xspawn::workers
