// Signals. Windows has none between processes: there SIGINT is an event that a thread of the
// receiver passes on, SIGTERM and SIGKILL end it at once, and all others do nothing.
#pragma once

#include <array>
#include <csignal>
#include <cstdint>
#include <string>

namespace xspawn::os {

// Those that standard C lacks.
constexpr int sighup = 1;
constexpr int sigkill = 9;
constexpr int sigpipe = 13;
constexpr int sigalrm = 14;
extern const int sigbus;
extern const int sigstop;
extern const int sigusr1;
extern const int sigusr2;

// The signal that makes a worker write its stacks even while it holds the GIL.
int stack_signal();
// The signal that tells the process which shows the output that a worker wants input.
int prompt_signal();
std::string signal_name(int signal);

void signal_process(int pid, int signal);
// Signals the group if `pid` leads one, and otherwise the process alone.
void signal_group(int pid, int signal);
// The main thread must have called this before it is signalled.
void note_main_thread();
void signal_main_thread(int signal);
// Ends the system call that it is blocked in. Only on Linux.
void wake_main_thread();
// See command::holds_interrupts. For the main thread.
void accept_interrupts();
void ignore_signal(int signal);

// While one exists, the calling thread takes no signals, nor do threads that it starts.
class signals_blocked {
public:
    signals_blocked();
    signals_blocked(const signals_blocked&) = delete;
    signals_blocked& operator=(const signals_blocked&) = delete;
    ~signals_blocked(); // NOLINT: it has nothing to do only on Windows.

private:
    std::array<std::uint64_t, 16> m_before{}; // Room for the system's mask.
};

} // namespace xspawn::os
