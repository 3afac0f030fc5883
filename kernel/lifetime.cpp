#include "lifetime.hpp"

#include "os/files.hpp"
#include "os/process.hpp"
#include "os/survey.hpp"

#include <thread>

namespace xspawn::kernel {
namespace {

// A wrapper, such as a shell script, may stand between the server and the kernel. The number means
// nothing if it is not an ancestor's, as in a container.
std::optional<os::process_facts> ancestor(long pid) {
    auto facts = os::facts_of(os::parent_pid());
    while (facts && facts->pid != pid) {
        facts = os::facts_of(facts->parent);
    }
    return facts;
}

bool is_alive(const os::process_facts& process) {
    const auto now = os::facts_of(process.pid);
    if (!now) {
        // Reading facts takes a descriptor, and a cell may have used them all up.
        return os::exists(process.pid);
    }
    return now->started == process.started && !now->has_ended;
}

} // namespace

void exit_with_parent() {
    const char* named = std::getenv("JPY_PARENT_PID");
    if (named == nullptr) {
        return;
    }
    const os::signals_blocked blocked;
    std::thread([parent = os::parent_pid(), server = ancestor(std::strtol(named, nullptr, 10))] {
        while (os::parent_pid() == parent && (!server || is_alive(*server))) {
            std::this_thread::sleep_for(std::chrono::milliseconds(500));
        }
        end_subprocesses();
        os::remove_remains_of(os::own_pid());
        std::_Exit(1);
    }).detach();
}

void interrupt_for_shutdown(const std::atomic<bool>& is_running) {
    os::signal_process(os::own_pid(), SIGINT);
    // Python misses a signal that comes just before it blocks, until another one wakes it.
    const os::signals_blocked blocked;
    std::thread([&is_running] {
        std::this_thread::sleep_for(std::chrono::milliseconds(300));
        if (is_running) {
            os::wake_main_thread();
        }
    }).detach();
}

void end_subprocesses() {
    auto others = os::all_processes();
    const auto own = os::facts_of(os::own_pid());
    std::erase_if(others, [&](const auto& each) { return !own || each.group != own->group; });
    std::vector<int> family{os::own_pid()};
    for (std::size_t at = 0; at < family.size(); ++at) {
        for (const auto& each : others) {
            if (each.parent == family[at]) {
                family.push_back(each.pid);
                os::signal_process(each.pid, SIGTERM);
            }
        }
    }
}

} // namespace xspawn::kernel
