#include "relay/worker_table.hpp"

#include <algorithm>

namespace xspawn::relay {
namespace {

constexpr std::size_t most_remembered = 64;

bool is_waiting(const worker_entry& each) {
    return !each.is_awaited && !each.reported && each.process.failure(false);
}

} // namespace

worker_entry& worker_table::add(int id, workers::worker&& process,
                                std::unique_ptr<pipe_reader> output) {
    return *(m_entries[id] = std::make_unique<worker_entry>(std::move(process), std::move(output)));
}

std::vector<worker_entry*> worker_table::find(const std::vector<int>& ids) {
    std::vector<worker_entry*> found;
    for (const int id : ids) {
        if (const auto at = m_entries.find(id); at != m_entries.end()) {
            found.push_back(at->second.get());
        }
    }
    return found;
}

std::size_t worker_table::count_alive() const {
    return static_cast<std::size_t>(std::ranges::count_if(
        m_entries, [](const auto& entry) { return entry.second->process.is_alive(); }));
}

std::vector<worker_entry*> worker_table::busy_for(cell_id cell) {
    std::vector<worker_entry*> found;
    for (auto& [id, each] : m_entries) {
        if (each->process.is_busy() && each->process.status().cell() == cell) {
            found.push_back(each.get());
        }
    }
    return found;
}

bool worker_table::has_failures_waiting() const {
    return std::ranges::any_of(m_entries, [](auto& entry) { return is_waiting(*entry.second); });
}

void worker_table::print_failures(bool now, const printer& print) {
    std::map<cell_id, std::vector<worker_entry*>> by_cell;
    for (auto& [id, each] : m_entries) {
        if (is_waiting(*each)) {
            each->failed_at = each->failed_at.value_or(clock::now());
            by_cell[each->process.status().cell()].push_back(each.get());
        }
    }
    for (const auto& [cell, failed] : by_cell) {
        if (now || is_due(cell, failed)) {
            print_cell(cell, failed, print);
        }
    }
}

bool worker_table::is_due(cell_id cell, const std::vector<worker_entry*>& failed) {
    auto since = clock::now();
    bool has_cause = m_reported.contains(cell);
    for (const auto* each : failed) {
        since = std::min(since, each->failed_at.value_or(since));
        const auto what = each->process.failure(false);
        has_cause |= what && !diagnose::is_knock_on(*what);
    }
    if (!has_cause) {
        // The cause may be a peer that is still cleaning up after its exception.
        for (auto* peer : busy_for(cell)) {
            if (!std::exchange(peer->probed_for_peer, true)) {
                peer->process.probe();
            }
        }
    }
    return clock::now() - since >= std::chrono::duration<double>(diagnose::time_to_wait(has_cause));
}

void worker_table::print_cell(cell_id cell, const std::vector<worker_entry*>& failed,
                              const printer& print) {
    auto group = failed;
    for (auto* peer : busy_for(cell)) {
        if (std::exchange(peer->probed_for_peer, false) && !peer->process.failure(false)) {
            group.push_back(peer);
        }
    }
    std::vector<diagnose::failure> fresh;
    std::string asides;
    const auto& earlier = m_reported[cell];
    for (auto& what : take_failures(group, false)) {
        const auto twin = std::ranges::find_if(earlier, [&](const auto& other) {
            return diagnose::are_alike(what, other) ||
                   (what.pid == other.pid && what.error && other.error &&
                    what.error->message == other.error->message);
        });
        if (twin != earlier.end()) {
            // A peer that was caught cleaning up has been reported already.
            asides += twin->pid == what.pid ? "" : diagnose::aside(what, *twin);
        } else if (diagnose::is_knock_on(what) && !earlier.empty()) {
            asides += diagnose::aside(what, earlier.front());
        } else {
            fresh.push_back(std::move(what));
        }
    }
    print(cell, diagnose::report(fresh) + asides);
    for (const auto& what : fresh) {
        remember(cell, what);
    }
}

std::vector<diagnose::failure> worker_table::take_failures(const std::vector<worker_entry*>& group,
                                                           bool any_exit) {
    std::vector<diagnose::failure> failures;
    std::vector<diagnose::failure> unwinding;
    for (auto* each : group) {
        if (auto what = each->process.failure(any_exit)) {
            failures.push_back(std::move(*what));
            each->reported = true;
        } else if (const auto& handled = each->process.unwinding()) {
            unwinding.push_back(*handled);
        }
    }
    diagnose::sort_by_blame(failures, unwinding);
    return failures;
}

const diagnose::failure* worker_table::first_failure(cell_id cell) const {
    const auto found = m_reported.find(cell);
    return found == m_reported.end() || found->second.empty() ? nullptr : &found->second.front();
}

void worker_table::remember(cell_id cell, const diagnose::failure& what) {
    if (m_reported[cell].size() < most_remembered) {
        m_reported[cell].push_back(what);
    }
    if (m_reported.size() > most_remembered) {
        m_reported.erase(m_reported.begin());
    }
}

void worker_table::remove_finished() {
    std::erase_if(m_entries, [](const auto& entry) {
        const worker_entry& each = *entry.second;
        return each.is_drained && each.output->is_closed() && each.forgotten && !is_waiting(each);
    });
}

} // namespace xspawn::relay
