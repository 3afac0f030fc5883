// xspawn-guardian OWNER_PID TOKEN FOLDER...
// See workspace.hpp. Packets on descriptor 0 are "PID START_TIME [PIPE]", "?" to take stock, which
// is answered, "heir PID SPARED..." to leave some processes and the folders alone until that one
// has ended, or empty to clear up now. With no arguments, it only shows that it can run.

#include "os/files.hpp"
#include "os/packet.hpp"
#include "os/program.hpp"
#include "os/survey.hpp"
#include "workers/interrupt_filter.hpp"
#include "workers/sweep.hpp"

#include <algorithm>
#include <filesystem>
#include <sstream>
#include <thread>

namespace {

using namespace xspawn;

void note_heir(std::istringstream words, workers::known_processes& known,
               std::vector<os::process_facts>& heirs) {
    int pid = 0;
    words >> pid;
    if (const auto facts = os::facts_of(pid)) {
        heirs.push_back(*facts);
        do {
            known.spared.insert(pid);
        } while (words >> pid);
    }
}

void await_end(const os::process_facts& process) {
    for (auto now = os::facts_of(process.pid);
         now && now->started == process.started && !now->has_ended;
         now = os::facts_of(process.pid)) {
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
}

workers::known_processes listen_until_the_end(int owner, const std::string& session_id,
                                              std::vector<os::process_facts>& heirs) {
    using namespace std::chrono_literals;
    workers::known_processes known;
    // A fork of the owner can keep the socket open, so the owner itself is watched too.
    const auto exit_signal = os::open_exit_signal(owner);
    const std::vector<int> fds{0, exit_signal.get()};
    while (true) {
        const auto ready = os::wait_readable(fds, exit_signal ? os::forever : 500ms);
        if (!ready.empty() && ready.front() == 0) {
            os::packet packet;
            if (!os::collect(0, packet) || packet.data.empty()) {
                return known;
            }
            std::istringstream words(packet.data);
            int pid = 0;
            std::string pipe;
            if (packet.data.starts_with("heir ")) {
                note_heir(std::istringstream(packet.data.substr(5)), known, heirs);
            } else if (!(words >> pid)) {
                workers::find_living(session_id, known);
                os::deliver(0, "!");
            } else if (words >> known.started[pid] >> pipe) {
                known.pipes.insert(pipe);
            }
        } else if (!ready.empty() || os::parent_pid() != owner) {
            return known;
        }
    }
}

// On Windows, its files stay for as long as the processes that map them take to end.
void clear_away(const std::filesystem::path& folder) {
    for (int tries = 0; tries < 100 && !os::remove_folder(folder); ++tries) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
}

} // namespace

int main(int argc, char** argv) try {
    auto arguments = os::own_arguments(argc, argv);
    arguments.erase(arguments.begin());
    if (arguments.empty()) {
        return 0;
    }
    // Windows does not let a folder go while it is a process's current one.
    std::filesystem::current_path(std::filesystem::path(arguments.back()).root_path());
    // Jupyter may signal all of a kernel's children on its way to killing the kernel.
    const os::signals_blocked blocked;
    workers::note_interrupts(arguments.back());
    std::vector<os::process_facts> heirs;
    auto known = listen_until_the_end(std::stoi(arguments.at(0)), arguments.at(1), heirs);
    workers::sweep(arguments.at(1), known);
    if (!heirs.empty()) {
        os::descriptor(0).close(); // The owner waits for this.
        std::ranges::for_each(heirs, await_end);
        known.spared.clear();
        workers::sweep(arguments.at(1), known);
    }
    // An owner that is still there may yet be killed, as Jupyter does to one that is slow to exit.
    os::remove_remains_of(std::stoi(arguments.at(0)));
    for (const auto& folder : std::span(arguments).subspan(2)) {
        clear_away(folder);
    }
    return 0;
} catch (const std::exception&) {
    return 2;
}
