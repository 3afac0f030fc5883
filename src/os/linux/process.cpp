#include "os/process.hpp"

#include "os/platform.hpp"
#include "os/posix/parts.hpp"

#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <mutex>
#include <system_error>

namespace xspawn::os {

namespace {

// The same on every architecture, and newer than the headers that conda builds against.
constexpr long pidfd_open_call = 434;
constexpr long close_range_call = 436;

// Several threads may adopt at once, and the last of them puts the setting back.
struct adoptions {
    std::mutex mutex;
    int count = 0;
    int setting_before = 0;
};

adoptions& own_adoptions() {
    static adoptions state;
    [[maybe_unused]] static const int registered =
        ::pthread_atfork(nullptr, nullptr, [] { std::construct_at(&state); });
    return state;
}

// Runs after vfork, so it makes system calls only.
[[noreturn]] void become(char* const* arguments, char* const* variables,
                         const std::vector<descriptor>& fds, const sigset_t& mask,
                         volatile int& error) {
    struct sigaction standard{};
    standard.sa_handler = SIG_DFL;
    for (int signal = 1; signal < NSIG; ++signal) {
        ::sigaction(signal, &standard, nullptr);
    }
    ::setpgid(0, 0);
    int next = 0;
    for (const auto& fd : fds) {
        ::dup2(fd.get(), next++);
    }
    if (::syscall(close_range_call, next, ~0U, 0) != 0) {
        for (const auto end = std::min(::sysconf(_SC_OPEN_MAX), 65536L); next < end; ++next) {
            ::close(next);
        }
    }
    ::sigprocmask(SIG_SETMASK, &mask, nullptr);
    ::execve(arguments[0], arguments, variables);
    error = errno;
    ::_exit(127);
}

// posix_spawn cannot close the other descriptors with the C library that conda targets.
[[gnu::noinline]] int start(char* const* arguments, char* const* variables,
                            const std::vector<descriptor>& fds, const sigset_t& mask,
                            volatile int& error) {
    const int pid = ::vfork(); // NOLINT
    if (pid == 0) {
        become(arguments, variables, fds, mask, error); // NOLINT
    }
    return pid;
}

} // namespace

const platform this_platform{.name = "Linux", .has_jobs = true, .forks_by_default = true};

int spawn(const command& what) {
    const exec_arguments given(what);
    const signals_blocked blocked;
    volatile int error = 0;
    const int pid =
        checked(start(given.arguments.data(), given.variables.data(), given.fds, given.mask, error),
                "cannot start a process");
    if (error != 0) {
        reap(pid);
        throw std::system_error(error, std::generic_category(), "cannot run " + what.arguments[0]);
    }
    return pid;
}

int fork_child() {
    return checked(::fork(), "cannot fork");
}

int fork_orphan(int gate) {
    const signals_blocked blocked;
    volatile int pid = -1;
    // The process in the middle borrows our memory: copying it twice would double the cost.
    const int middle = ::vfork(); // NOLINT
    if (middle == 0) {
        pid = ::fork(); // NOLINT
        if (pid == 0) {
            return 0; // NOLINT: this process has memory of its own.
        }
        if (char packet = 0; pid > 0 && gate >= 0 && ::read(gate, &packet, 1) != 1) {
            kill_and_reap(pid); // NOLINT
            pid = -1;
        }
        ::_exit(0);
    }
    reap(checked(middle, "cannot fork"));
    return checked(pid, "cannot fork");
}

bool can_adopt() {
    static const bool can = [] {
        int now = 0;
        return ::prctl(PR_GET_CHILD_SUBREAPER, &now) == 0 &&
               ::prctl(PR_SET_CHILD_SUBREAPER, 1) == 0 && ::prctl(PR_SET_CHILD_SUBREAPER, now) == 0;
    }();
    return can;
}

adoption::adoption() {
    if (!can_adopt()) {
        return;
    }
    auto& state = own_adoptions();
    const std::scoped_lock lock(state.mutex);
    if (state.count == 0) {
        ::prctl(PR_GET_CHILD_SUBREAPER, &state.setting_before);
        checked(::prctl(PR_SET_CHILD_SUBREAPER, 1), "cannot adopt a process");
    }
    ++state.count;
    m_is_counted = true;
}

adoption::~adoption() {
    auto& state = own_adoptions();
    const std::scoped_lock lock(state.mutex);
    if (m_is_counted && --state.count == 0) {
        ::prctl(PR_SET_CHILD_SUBREAPER, state.setting_before);
    }
}

descriptor open_exit_signal(int pid) {
    return descriptor(static_cast<int>(::syscall(pidfd_open_call, pid, 0)));
}

int stack_signal() {
    return SIGRTMIN + 7;
}

int prompt_signal() {
    return SIGRTMIN + 8;
}

void note_main_thread() {}

void signal_main_thread(int signal) {
    ::syscall(SYS_tgkill, ::getpid(), ::getpid(), signal);
}

void wake_main_thread() {
    struct sigaction wake{};
    wake.sa_handler = [](int /*signal*/) {};
    ::sigaction(SIGURG, &wake, nullptr);
    signal_main_thread(SIGURG);
}

} // namespace xspawn::os
