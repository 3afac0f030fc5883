#include "workers/forking_starter.hpp"

#include "os/process.hpp"

#include <algorithm>

namespace xspawn::workers {
namespace {

using phase = warm_template::phase;

// One for plain workers and one for ranks, where their thread settings differ.
constexpr std::size_t most_slots = 2;
// Such as for training, validation and testing.
constexpr std::size_t most_holders = 3;
} // namespace

started_worker forking_starter::start_warm(const request& asked) {
    const auto& wanted = asked.wanted;
    if (slot* holder = find_holder(wanted, asked.values.key)) {
        if (auto started = start_if_fresh(*holder, asked); started.why_cold.empty()) {
            return started;
        }
    }
    std::string why_cold;
    slot* found = find(wanted, why_cold);
    if (found == nullptr) {
        return {.why_cold = why_cold};
    }
    if (!found->serving) {
        return {.why_cold = "the template was still importing"};
    }
    if (!asked.values.key.empty() && staleness(*found, wanted, asked.cell).empty()) {
        if (slot* holder = add_holder(*found, asked.values)) {
            found = holder;
        }
    }
    return start_if_fresh(*found, asked);
}

void forking_starter::begin_fork(const conditions& wanted) {
    const std::scoped_lock lock(m_mutex);
    poll();
    std::string ignored;
    // Only the packed values can tell whether a template that holds some is the one to fork.
    const slot* found = m_holders.empty() ? find(wanted, ignored) : nullptr;
    if (found != nullptr && found->serving) {
        found->serving->begin_fork();
    }
}

void forking_starter::call_off_forks() {
    const std::scoped_lock lock(m_mutex);
    for (const auto& each : m_slots) {
        if (each.serving) {
            each.serving->call_off_fork();
        }
    }
}

// To check a template's files takes about as long as its fork, so both are done at once.
started_worker forking_starter::start_if_fresh(slot& which, const request& asked) {
    std::string why_stale;
    auto started = start_from(*which.serving, asked,
                              [&] { why_stale = staleness(which, asked.wanted, asked.cell); });
    if (why_stale.empty()) {
        return started;
    }
    if (started.why_cold.empty()) {
        os::kill_and_reap(started.pid); // It has not had its order yet.
    }
    if (which.is_outdated) {
        which.serving.reset();
        which.coming.reset();
    }
    return {.why_cold = why_stale};
}

forking_starter::slot* forking_starter::find_holder(const conditions& wanted,
                                                    const std::string& key) {
    for (auto at = m_holders.begin(); at != m_holders.end(); ++at) {
        if (at->values == key && at->serving && mismatch(at->serving->made(), wanted).empty()) {
            m_holders.splice(m_holders.begin(), m_holders, at);
            return &m_holders.front();
        }
    }
    return nullptr;
}

forking_starter::slot* forking_starter::add_holder(const slot& plain,
                                                   const offered_values& values) {
    auto clone =
        values.key.empty() || m_unloadable.contains(values.key) ? nullptr : plain.serving->clone();
    if (!clone) {
        return nullptr;
    }
    m_holders.resize(std::min(m_holders.size(), most_holders - 1));
    clone->order({plain.serving->made().command,
                  {},
                  plain.wanted.varying,
                  m_limits.idle_seconds,
                  values.snapshot});
    if (clone->await() != phase::ready) {
        m_unloadable.insert(values.key);
        return nullptr;
    }
    return &m_holders.emplace_front(plain.wanted, values.key, std::move(clone), nullptr,
                                    plain.checked_in_cell, plain.checked_at);
}

void forking_starter::keep_values(const std::set<std::string>& keys) {
    const std::scoped_lock lock(m_mutex);
    m_holders.remove_if([&](const slot& each) { return !keys.contains(each.values); });
    std::erase_if(m_unloadable, [&](const auto& key) { return !keys.contains(key); });
}

std::string forking_starter::staleness(slot& which, const conditions& wanted, std::int64_t cell) {
    using namespace std::chrono_literals;
    const auto& made = which.serving->made();
    auto why = changed_on_disk(made.folders);
    // Installers change a folder. An edit in place shows only in the file, and there are thousands.
    const auto now = std::chrono::steady_clock::now();
    const bool is_due = cell != which.checked_in_cell || now - which.checked_at > 2s;
    if (why.empty() && (is_due || which.is_outdated)) {
        why = changed_on_disk(made.files);
        which.checked_in_cell = cell;
        which.checked_at = now;
    }
    which.is_outdated = !why.empty();
    return which.is_outdated ? why : shadowing(made, wanted);
}

forking_starter::slot* forking_starter::find(const conditions& wanted, std::string& why_not) {
    std::string ignored;
    slot* found = find(wanted, true, ignored);
    return found != nullptr ? found : find(wanted, false, why_not);
}

forking_starter::slot* forking_starter::find(const conditions& wanted, bool is_same_use,
                                             std::string& why_not) {
    std::string first_reason;
    for (auto at = m_slots.begin(); at != m_slots.end(); ++at) {
        if (is_same_use && at->wanted.varying.empty() != wanted.varying.empty()) {
            continue;
        }
        const auto why = mismatch_of(at->serving.get(), at->wanted, wanted);
        if (why.empty()) {
            m_slots.splice(m_slots.begin(), m_slots, at);
            return &m_slots.front();
        }
        first_reason = first_reason.empty() ? why : first_reason;
    }
    why_not = first_reason.empty() ? m_why_none : first_reason;
    return nullptr;
}

void forking_starter::prepare_for(const conditions& wanted) {
    std::string ignored;
    slot* found = find(wanted, true, ignored);
    if (found == nullptr && can_share_template()) {
        found = find(wanted, false, ignored);
    }
    // One that serves both sorts imports only what ranks can have.
    const bool keeps_use =
        found != nullptr && wanted.varying.empty() && !found->wanted.varying.empty();
    if (found == nullptr) {
        found = &m_slots.emplace_front();
        m_slots.resize(std::min(m_slots.size(), most_slots));
    } else if (found->serving && !changed_on_disk(found->serving->made().folders).empty()) {
        *found = {};
    }
    if (!found->coming) {
        if (!keeps_use || !found->serving) {
            found->wanted = wanted;
        }
        grow(*found);
    }
    for (auto& holder : m_holders) {
        if (!holder.coming && mismatch(holder.serving->made(), wanted).empty()) {
            grow(holder);
        }
    }
}

void forking_starter::grow(slot& which) {
    const auto modules = missing(which.wanted, which.serving.get());
    if (!which.serving && which.values.empty()) {
        which.coming = new_template(which.wanted);
    } else if (which.serving && !modules.empty()) {
        which.coming = which.serving->clone();
    }
    if (which.coming) {
        which.coming->order(
            {which.wanted.command, modules, which.wanted.varying, m_limits.idle_seconds});
    }
}

void forking_starter::poll(slot& each) {
    if (each.serving && each.serving->poll() == phase::gone) {
        each.serving.reset();
        m_why_none = "the template had been released";
    }
    const auto progress = each.coming ? each.coming->poll() : phase::importing;
    if (progress == phase::ready) {
        each.serving = std::move(each.coming);
    } else if (progress == phase::gone) {
        if (const auto failed = std::move(each.coming); note_end(each.wanted, *failed)) {
            grow(each);
        }
    }
}

void forking_starter::poll() {
    for (auto* list : {&m_slots, &m_holders}) {
        for (auto& each : *list) {
            poll(each);
        }
    }
    m_slots.remove_if([](const slot& each) { return !each.serving && !each.coming; });
    m_holders.remove_if([](const slot& each) { return !each.serving; });
}

bool forking_starter::is_worth_awaiting(const conditions& wanted,
                                        const std::set<std::string>& packages) {
    const std::scoped_lock lock(m_mutex);
    poll();
    std::string ignored;
    const slot* found = find(wanted, ignored);
    if (found == nullptr || !found->coming) {
        return false;
    }
    return std::ranges::any_of(found->coming->modules(), [&](const auto& name) {
        const auto package = name.substr(0, name.find('.'));
        return packages.contains(package) &&
               !(found->serving && found->serving->made().packages.contains(package));
    });
}

void forking_starter::adopt(std::unique_ptr<warm_template> forked) {
    const std::scoped_lock lock(m_mutex);
    m_slots.emplace_front().serving = std::move(forked);
}

void forking_starter::release() {
    const std::scoped_lock lock(m_mutex);
    m_slots.clear();
    m_holders.clear();
}

json forking_starter::list_templates() const {
    auto rows = json::array();
    for (const auto* list : {&m_slots, &m_holders}) {
        for (const auto& each : *list) {
            for (const auto* one : {each.serving.get(), each.coming.get()}) {
                if (one != nullptr) {
                    rows.push_back(row_of(*one, one == each.serving.get(), !each.values.empty()));
                }
            }
        }
    }
    return rows;
}

} // namespace xspawn::workers
