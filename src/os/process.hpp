// Starting and reaping processes. Reaping is always by pid: waiting for any child
// would steal the exit codes of the user's own subprocesses.
#pragma once

#include "os/descriptor.hpp"
#include "os/signals.hpp"

#include <map>
#include <optional>

namespace xspawn::os {

using environment = std::map<std::string, std::string>;

struct command {
    std::vector<std::string> arguments; // The first is the path of the program.
    environment variables;
    std::vector<int> fds; // The child's descriptors 0, 1, 2 and so on. It gets no others.
    // It starts with SIGINT blocked, until it calls accept_interrupts.
    bool holds_interrupts = false;
    // On Windows all others end with this process, and so do their descendants.
    bool outlives_us = false;
};

// The child leads a new process group and has default signal handling. Throws if the program could
// not be started.
int spawn(const command& what);

// Whether templates can fork workers here. If not, the two forks throw and adoption does nothing.
bool can_adopt();
int fork_child();
// Forks a child that is at once an orphan, and so passes to the nearest adopting ancestor.
// Returns 0 in that child, and its pid in the caller.
//
// With a `gate`, the child runs at once, but is an orphan only when a packet has come through that
// socket. The caller waits until then. If the socket ends instead, the child is killed and this
// throws.
int fork_orphan(int gate = -1);

// While one exists, this process adopts its orphaned descendants.
class adoption {
public:
    adoption();
    adoption(const adoption&) = delete;
    adoption& operator=(const adoption&) = delete;
    ~adoption();

private:
    bool m_is_counted = false;
};

int own_pid();
int parent_pid();
int own_thread_id();
// On Windows the names are in capitals, as Python has them.
environment own_environment();
void lead_process_group();
// A descriptor that becomes readable when the process ends; none where the system has no such
// thing.
descriptor open_exit_signal(int pid);
// For a process that has ended in a way that the system does not tell.
constexpr int unknown_exit = 256;
// Whether it is the code of an exception that has ended a process on Windows.
constexpr bool is_exception_code(int code) {
    return code < -255;
}
// "exited with code 3" or "was killed by SIGKILL". A negative code is a signal's number.
std::string describe_exit(int code);
// What a shell reports for a command that this signal ended.
constexpr int exit_code_of(int signal) {
    return is_exception_code(-signal) ? 1 : 128 + signal;
}
// The exit code of a child that has ended, which is left for somebody else to reap.
std::optional<int> peek_at_child(int pid);
// Until peek_at_child has an answer. False if a signal may have come first.
bool await_child(int pid);
bool exists(int pid);
// Collects a child that has ended. False if it still runs.
bool try_reap(int pid);
void kill_and_reap(int pid);
// Each worker costs a few descriptors, and the usual soft limit is low.
void raise_descriptor_limit();

} // namespace xspawn::os
