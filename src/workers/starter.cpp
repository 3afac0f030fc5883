#include "workers/starter.hpp"

#include "os/survey.hpp"

#include <algorithm>

namespace xspawn::workers {
namespace {

using phase = warm_template::phase;

// One for plain workers and one for ranks, whose thread settings differ.
constexpr std::size_t most_slots = 2;
// Such as for training, validation and testing.
constexpr std::size_t most_holders = 3;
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

started_worker starter::start(const conditions& wanted, int out, int err, std::string why_cold,
                              std::int64_t cell, const offered_values& values) {
    const std::scoped_lock lock(m_mutex);
    poll();
    if (why_cold.empty() && !os::can_adopt()) {
        why_cold = "this system lets no process adopt another, which a template needs";
    }
    slot* found = why_cold.empty() ? find_holder(wanted, values.key, cell) : nullptr;
    if (std::string ignored; why_cold.empty() && found == nullptr) {
        found = find(wanted, true, ignored);
        found = found != nullptr ? found : find(wanted, false, why_cold);
        if (found != nullptr) {
            why_cold = found->serving ? staleness(*found, wanted, cell)
                                      : "the template was still importing";
        }
        if (auto* holder = why_cold.empty() ? add_holder(*found, values) : nullptr) {
            found = holder;
        }
    }
    if (why_cold.empty()) {
        auto sockets = os::make_packet_sockets();
        if (const auto pid = found->serving->fork_worker(sockets.far.get(), out, err)) {
            return {*pid, std::move(sockets.near), {}};
        }
        why_cold = "the template had gone";
    }
    auto sockets = os::make_packet_sockets();
    const int pid = spawn_interpreter(wanted, "worker", out, err, sockets.far.get());
    return {pid, std::move(sockets.near), std::move(why_cold)};
}

starter::slot* starter::find_holder(const conditions& wanted, const std::string& key,
                                    std::int64_t cell) {
    for (auto at = m_holders.begin(); at != m_holders.end(); ++at) {
        if (at->values == key && at->serving && mismatch(at->serving->made(), wanted).empty() &&
            staleness(*at, wanted, cell).empty()) {
            m_holders.splice(m_holders.begin(), m_holders, at);
            return &m_holders.front();
        }
    }
    return nullptr;
}

starter::slot* starter::add_holder(const slot& plain, const offered_values& values) {
    auto clone =
        values.key.empty() || m_unloadable.contains(values.key) ? nullptr : plain.serving->clone();
    if (!clone) {
        return nullptr;
    }
    m_holders.resize(std::min(m_holders.size(), most_holders - 1));
    clone->order({}, plain.wanted.varying, m_idle_seconds, values.snapshot);
    if (clone->await() != phase::ready) {
        m_unloadable.insert(values.key);
        return nullptr;
    }
    return &m_holders.emplace_front(plain.wanted, values.key, std::move(clone), nullptr,
                                    plain.checked_in_cell, plain.checked_at);
}

void starter::keep_values(const std::set<std::string>& keys) {
    const std::scoped_lock lock(m_mutex);
    m_holders.remove_if([&](const slot& each) { return !keys.contains(each.values); });
    std::erase_if(m_unloadable, [&](const auto& key) { return !keys.contains(key); });
}

std::string starter::staleness(slot& which, const conditions& wanted, std::int64_t cell) {
    using namespace std::chrono_literals;
    const auto& made = which.serving->made();
    auto why = changed_on_disk(made.folders);
    // Installers change a folder. An edit in place shows only in the file, and there are thousands.
    const auto now = std::chrono::steady_clock::now();
    if (why.empty() && (cell != which.checked_in_cell || now - which.checked_at > 2s)) {
        why = changed_on_disk(made.files);
        which.checked_in_cell = cell;
        which.checked_at = now;
    }
    if (!why.empty()) {
        which.serving.reset();
        which.coming.reset();
        return why;
    }
    return shadowing(made, wanted);
}

starter::slot* starter::find(const conditions& wanted, bool is_same_use, std::string& why_not) {
    std::string first_reason;
    for (auto at = m_slots.begin(); at != m_slots.end(); ++at) {
        if (is_same_use && at->wanted.varying.empty() != wanted.varying.empty()) {
            continue;
        }
        const auto why =
            mismatch(at->serving ? at->serving->made() : expected_of(at->wanted, wanted), wanted);
        if (why.empty()) {
            m_slots.splice(m_slots.begin(), m_slots, at);
            return &m_slots.front();
        }
        first_reason = first_reason.empty() ? why : first_reason;
    }
    why_not = first_reason.empty() ? m_why_none : first_reason;
    return nullptr;
}

void starter::warm(const conditions& wanted, const std::vector<std::string>& modules,
                   double idle_seconds) {
    if (!os::can_adopt()) {
        return;
    }
    const std::scoped_lock lock(m_mutex);
    m_modules = modules;
    m_idle_seconds = idle_seconds;
    poll();
    std::string ignored;
    slot* found = find(wanted, true, ignored);
    if (found == nullptr) {
        found = &m_slots.emplace_front();
        m_slots.resize(std::min(m_slots.size(), most_slots));
    } else if (found->serving && !changed_on_disk(found->serving->made().folders).empty()) {
        *found = {};
    }
    if (!found->coming) {
        found->wanted = wanted;
        grow(*found);
    }
    for (auto& holder : m_holders) {
        if (!holder.coming && mismatch(holder.serving->made(), wanted).empty()) {
            grow(holder);
        }
    }
}

void starter::grow(slot& which) {
    const auto& [left_out, untried] = exclusions_of(which);
    std::vector<std::string> missing;
    for (const auto& name : m_modules) {
        const auto covers = [&](const auto& entry) { return is_within(name, entry.first); };
        if (std::ranges::none_of(left_out, covers) && !untried.contains(name) &&
            !(which.serving && which.serving->modules().contains(name))) {
            missing.push_back(name);
        }
    }
    if (!which.serving && which.values.empty()) {
        auto sockets = os::make_packet_sockets();
        const auto null = os::open_null();
        const int pid =
            spawn_interpreter(which.wanted, "template", null.get(), null.get(), sockets.far.get());
        which.coming = std::make_unique<warm_template>(pid, std::move(sockets.near));
    } else if (which.serving && !missing.empty()) {
        which.coming = which.serving->clone();
    }
    if (which.coming) {
        which.coming->order(missing, which.wanted.varying, m_idle_seconds);
    }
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

void starter::poll(slot& each) {
    if (each.serving && each.serving->poll() == phase::gone) {
        each.serving.reset();
        m_why_none = "the template had been released";
    }
    const auto progress = each.coming ? each.coming->poll() : phase::importing;
    if (progress == phase::ready) {
        each.serving = std::move(each.coming);
    } else if (progress == phase::gone) {
        const auto failed = std::move(each.coming);
        if (const auto& name = failed->unsafe_module(); !name.empty()) {
            // One death may have been somebody's kill.
            if (!failed->why_unsafe().empty() || !m_suspects.insert(name).second) {
                leave_out(exclusions_of(each), name,
                          failed->why_unsafe().empty() ? "ends the interpreter"
                                                       : failed->why_unsafe());
            }
            grow(each);
        }
    }
}

void starter::poll() {
    for (auto* list : {&m_slots, &m_holders}) {
        for (auto& each : *list) {
            poll(each);
        }
    }
    m_slots.remove_if([](const slot& each) { return !each.serving && !each.coming; });
    m_holders.remove_if([](const slot& each) { return !each.serving; });
}

bool starter::is_worth_awaiting(const conditions& wanted, const std::set<std::string>& packages) {
    const std::scoped_lock lock(m_mutex);
    poll();
    std::string ignored;
    const slot* found = find(wanted, true, ignored);
    if (found == nullptr || !found->coming) {
        return false;
    }
    return std::ranges::any_of(found->coming->modules(), [&](const auto& name) {
        const auto package = name.substr(0, name.find('.'));
        return packages.contains(package) &&
               !(found->serving && found->serving->made().packages.contains(package));
    });
}

void starter::adopt(int pid, os::descriptor socket, const template_origin& made) {
    const std::scoped_lock lock(m_mutex);
    m_slots.emplace_front().serving = std::make_unique<warm_template>(pid, std::move(socket), made);
}

void starter::release() {
    const std::scoped_lock lock(m_mutex);
    m_slots.clear();
    m_holders.clear();
}

json starter::describe() {
    const std::scoped_lock lock(m_mutex);
    poll();
    auto templates = json::array();
    std::vector<const slot*> slots;
    for (const auto* list : {&m_slots, &m_holders}) {
        std::ranges::transform(*list, std::back_inserter(slots), [](auto& each) { return &each; });
    }
    for (const auto* each : slots) {
        for (const auto* process : {each->serving.get(), each->coming.get()}) {
            if (process != nullptr) {
                const auto facts = os::facts_of(process->pid()).value_or(os::process_facts{});
                templates.push_back({{"pid", process->pid()},
                                     {"ready", process == each->serving.get()},
                                     {"has_values", !each->values.empty()},
                                     {"cpu_seconds", facts.cpu_seconds},
                                     {"memory", facts.resident_bytes}});
            }
        }
    }
    auto left_out = m_for_workers.left_out;
    left_out.insert(m_for_ranks.left_out.begin(), m_for_ranks.left_out.end());
    return {{"templates", templates}, {"left_out", left_out}};
}

} // namespace xspawn::workers
