#include "workers/fork_threads.hpp"

#include "os/forking.hpp"
#include "os/process.hpp"
#include "os/survey.hpp"

#include <chrono>
#include <cstdlib>
#include <map>
#include <thread>

namespace xspawn::workers {
namespace {

using namespace std::chrono_literals;

// ZeroMQ's threads serve sockets that refuse to work in a fork. jemalloc and numexpr start theirs
// again there. NVIDIA's driver counts by its open devices and its state, since the one thread that
// NVML starts does not keep a fork from using the GPU.
bool is_looked_after(const std::string& name) {
    return name == own_thread_name || name.starts_with("ZMQbg") || name == "jemalloc_bg_thd" ||
           name == "numexpr" || name.starts_with("cuda0");
}

} // namespace

std::set<int> foreign_threads(const std::set<int>& ignored) {
    std::set<int> found;
    for (const int thread : os::own_threads()) {
        if (thread == os::own_thread_id() || ignored.contains(thread)) {
            continue;
        }
        if (const auto facts = os::facts_of_thread(thread);
            facts && !is_looked_after(facts->name)) {
            found.insert(thread);
        }
    }
    return found;
}

std::set<int> threads_lost_in_fork(std::set<int> threads) {
    if (threads.empty()) {
        return threads;
    }
    const int pid = os::fork_child();
    if (pid == 0) {
        std::_Exit(0);
    }
    os::kill_and_reap(pid);
    // A thread that has been joined stays listed for a moment.
    for (int tries = 0; tries < 50; ++tries) {
        std::erase_if(threads, [](int thread) { return !os::facts_of_thread(thread); });
        if (threads.empty()) {
            break;
        }
        std::this_thread::sleep_for(2ms);
    }
    return threads;
}

std::optional<int> find_computing_thread(const std::set<int>& threads) {
    // A thread is judged by the processor time that it uses, so that a loaded host changes nothing.
    constexpr double most_cpu_seconds = 0.035;
    // Threads that hand the GIL to each other can all seem to wait in one pass over them.
    constexpr int quiet_passes_wanted = 3;
    const auto deadline = std::chrono::steady_clock::now() + 2s;
    std::map<int, double> cpu_at_start;
    for (int quiet_passes = 0; quiet_passes < quiet_passes_wanted;) {
        ++quiet_passes;
        for (const int thread : threads) {
            const auto facts = os::facts_of_thread(thread);
            if (!facts || facts->is_waiting) {
                continue;
            }
            const double start = cpu_at_start.try_emplace(thread, facts->cpu_seconds).first->second;
            if (facts->cpu_seconds - start > most_cpu_seconds ||
                std::chrono::steady_clock::now() > deadline) {
                return thread;
            }
            quiet_passes = 0;
        }
        if (quiet_passes == 0) {
            std::this_thread::sleep_for(200us);
        }
    }
    return std::nullopt;
}

} // namespace xspawn::workers
