// Starting, signalling and reaping processes. Reaping is always by pid: waiting for any child
// would steal the exit codes of the user's own subprocesses.
#pragma once

#include "os/descriptor.hpp"

#include <csignal>
#include <map>
#include <optional>

namespace xspawn::os {

using environment = std::map<std::string, std::string>;

struct command {
    std::vector<std::string> arguments; // The first is the path of the program.
    environment variables;
    std::vector<int> fds; // The child's descriptors 0, 1, 2 and so on. It gets no others.
    // It starts with SIGINT blocked, and unblocks it when it is ready for it.
    bool holds_interrupts = false;
};

// The child leads a new process group and has default signal handling. Throws if the program could
// not be started.
int spawn(const command& what);

// Forks a child that is at once an orphan, and so passes to the nearest adopting ancestor.
// Returns 0 in that child, and its pid in the caller.
int fork_orphan();

bool can_adopt();

// While one exists, this process adopts its orphaned descendants.
class adoption {
public:
    adoption();
    adoption(const adoption&) = delete;
    adoption& operator=(const adoption&) = delete;
    ~adoption();

private:
    int m_before = 0;
};

// While one exists, the calling thread takes no signals, nor do threads that it starts.
class signals_blocked {
public:
    signals_blocked();
    signals_blocked(const signals_blocked&) = delete;
    signals_blocked& operator=(const signals_blocked&) = delete;
    ~signals_blocked();

private:
    sigset_t m_before{};
};

int own_pid();
int parent_pid();
int own_thread_id();
environment own_environment();
void lead_process_group();
// A descriptor that becomes readable when the process ends; none on systems too old for that.
descriptor open_exit_signal(int pid);
void signal_process(int pid, int signal);
// Signals the group if `pid` leads one, and otherwise the process alone.
void signal_group(int pid, int signal);
// The signal that makes a worker write its stacks even while it holds Python's lock.
int stack_signal();
// The signal that tells the process which shows the output that a worker wants input.
int prompt_signal();
void signal_main_thread(int signal);
std::string signal_name(int signal);
// For a process that has ended in a way that the system does not tell.
constexpr int unknown_exit = 256;
// "exited with code 3" or "was killed by SIGKILL". A negative code is a signal's number.
std::string describe_exit(int code);
// What a shell reports for a command that this signal ended.
constexpr int exit_code_of(int signal) {
    return 128 + signal;
}
// The exit code of a child that has ended, which is left for somebody else to reap.
std::optional<int> peek_at_child(int pid);
bool exists(int pid);
// Collects a child that has ended. False if it still runs.
bool try_reap(int pid);
void kill_and_reap(int pid);
// Each worker costs a few descriptors, and the usual soft limit is low.
void raise_descriptor_limit();

} // namespace xspawn::os
