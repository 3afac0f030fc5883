#include "relay/roster.hpp"

#include <algorithm>

namespace xspawn::relay {
namespace {

using namespace std::chrono_literals;

constexpr auto wait_for_peers = 100ms;
constexpr auto wait_for_cause = 1s;
constexpr std::size_t most_remembered = 64;

bool is_waiting(const member& each) {
    return !each.claimed && !each.reported && each.process.failure(false);
}

} // namespace

member& roster::add(int id, supervise::worker&& process, std::unique_ptr<source> output) {
    return *(m_members[id] = std::make_unique<member>(std::move(process), std::move(output)));
}

std::vector<member*> roster::find(const std::vector<int>& ids) {
    std::vector<member*> found;
    for (const int id : ids) {
        if (const auto at = m_members.find(id); at != m_members.end()) {
            found.push_back(at->second.get());
        }
    }
    return found;
}

std::size_t roster::count_alive() const {
    return static_cast<std::size_t>(std::ranges::count_if(
        m_members, [](const auto& entry) { return entry.second->process.is_alive(); }));
}

std::vector<member*> roster::busy_for(cell_id cell) {
    std::vector<member*> found;
    for (auto& [id, each] : m_members) {
        if (each->process.is_busy() && each->process.board().cell() == cell) {
            found.push_back(each.get());
        }
    }
    return found;
}

bool roster::has_failures_waiting() const {
    return std::ranges::any_of(m_members, [](auto& entry) { return is_waiting(*entry.second); });
}

void roster::print_failures(bool now, const printer& print) {
    std::map<cell_id, std::vector<member*>> by_cell;
    for (auto& [id, each] : m_members) {
        if (is_waiting(*each)) {
            each->failed_at = each->failed_at.value_or(clock::now());
            by_cell[each->process.board().cell()].push_back(each.get());
        }
    }
    for (const auto& [cell, failed] : by_cell) {
        if (now || is_due(cell, failed)) {
            print_cell(cell, failed, print);
        }
    }
}

bool roster::is_due(cell_id cell, const std::vector<member*>& failed) {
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
    return clock::now() - since >= (has_cause ? wait_for_peers : clock::duration(wait_for_cause));
}

void roster::print_cell(cell_id cell, const std::vector<member*>& failed, const printer& print) {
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

std::vector<diagnose::failure> roster::take_failures(const std::vector<member*>& group,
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

const diagnose::failure* roster::first_failure(cell_id cell) const {
    const auto found = m_reported.find(cell);
    return found == m_reported.end() || found->second.empty() ? nullptr : &found->second.front();
}

void roster::remember(cell_id cell, const diagnose::failure& what) {
    if (m_reported[cell].size() < most_remembered) {
        m_reported[cell].push_back(what);
    }
    if (m_reported.size() > most_remembered) {
        m_reported.erase(m_reported.begin());
    }
}

void roster::remove_finished() {
    std::erase_if(m_members, [](const auto& entry) {
        const member& each = *entry.second;
        return each.farewell_done && each.output->is_closed() && each.forgotten &&
               !is_waiting(each);
    });
}

} // namespace xspawn::relay
