#include "workers/sweep.hpp"

#include "os/files.hpp"
#include "os/process.hpp"
#include "os/survey.hpp"

#include <algorithm>
#include <thread>

namespace xspawn::workers {
namespace {

void add_descendants(std::set<int>& family, const std::vector<os::process_facts>& processes) {
    for (std::size_t before = 0; before != family.size();) {
        before = family.size();
        for (const auto& facts : processes) {
            if (family.contains(facts.parent) || family.contains(facts.group)) {
                family.insert(facts.pid);
            }
        }
    }
}

} // namespace

std::set<int> find_living(const std::string& session_id, known_processes& known) {
    const auto entry = std::string(session_variable) + "=" + session_id;
    auto processes = os::all_processes();
    std::erase_if(processes, [](const auto& facts) { return facts.pid == os::own_pid(); });
    std::set<int> ours;
    for (const auto& facts : processes) {
        const auto listed = known.started.find(facts.pid);
        if ((listed != known.started.end() && listed->second == facts.started) ||
            os::started_with(facts.pid, entry) ||
            known.pipes.contains(os::file_behind(facts.pid, 1))) {
            ours.insert(facts.pid);
        }
    }
    add_descendants(ours, processes);
    add_descendants(known.spared, processes);
    for (const auto& facts : processes) {
        // The guardian of a session inside this one has its own clearing up to do.
        if (facts.has_ended || facts.name == guardian_name || known.spared.contains(facts.pid)) {
            ours.erase(facts.pid);
        } else if (ours.contains(facts.pid)) {
            known.started[facts.pid] = facts.started;
        }
    }
    return ours;
}

void sweep(const std::string& session_id, known_processes known) {
    using namespace std::chrono_literals;
    const auto deadline = std::chrono::steady_clock::now() + 3s;
    // All are stopped before any is killed: a child forked meanwhile must still have its parent.
    std::set<int> stopped;
    while (std::chrono::steady_clock::now() < deadline) {
        const auto living = find_living(session_id, known);
        if (living.empty()) {
            std::ranges::for_each(stopped, os::remove_remains_of);
            return;
        }
        const auto count = stopped.size();
        stopped.insert(living.begin(), living.end());
        for (const int pid : living) {
            os::signal_process(pid, stopped.size() > count ? os::sigstop : os::sigkill);
        }
        std::this_thread::sleep_for(2ms);
    }
    for (const int pid : find_living(session_id, known)) {
        os::signal_process(pid, os::sigkill);
    }
}

} // namespace xspawn::workers
