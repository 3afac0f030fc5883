#include "os/process.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace xspawn::os {
namespace {

// The same on every architecture, and newer than the headers that conda builds against.
constexpr long pidfd_open_call = 434;
constexpr long close_range_call = 436;

std::vector<char*> pointers_to(const std::vector<std::string>& words) {
    std::vector<char*> pointers;
    pointers.reserve(words.size() + 1);
    for (const auto& word : words) {
        pointers.push_back(const_cast<char*>(word.c_str()));
    }
    pointers.push_back(nullptr);
    return pointers;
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

void reap(int pid) {
    while (::waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
    }
}

} // namespace

int spawn(const command& what) {
    // Asked first: emulators and ThreadSanitizer make vfork a fork, which loses the child's error.
    checked(::access(what.arguments.at(0).c_str(), X_OK), "cannot run " + what.arguments[0]);
    std::vector<std::string> entries;
    for (const auto& [name, value] : what.variables) {
        entries.push_back(name);
        entries.back().append("=").append(value);
    }
    const auto arguments = pointers_to(what.arguments);
    const auto variables = pointers_to(entries);
    std::vector<descriptor> fds;
    fds.reserve(what.fds.size());
    for (const int fd : what.fds) {
        fds.emplace_back(checked(::fcntl(fd, F_DUPFD_CLOEXEC, static_cast<int>(what.fds.size())),
                                 "cannot copy a descriptor"));
    }
    sigset_t mask;
    sigemptyset(&mask);
    if (what.holds_interrupts) {
        sigaddset(&mask, SIGINT);
    }
    const signals_blocked blocked;
    volatile int error = 0;
    const int pid = checked(start(arguments.data(), variables.data(), fds, mask, error),
                            "cannot start a process");
    if (error != 0) {
        reap(pid);
        throw std::system_error(error, std::generic_category(), "cannot run " + what.arguments[0]);
    }
    return pid;
}

int fork_orphan() {
    const signals_blocked blocked;
    volatile int pid = -1;
    // The process in the middle borrows our memory: copying it twice would double the cost.
    const int middle = ::vfork(); // NOLINT
    if (middle == 0) {
        pid = ::fork(); // NOLINT
        if (pid == 0) {
            return 0; // NOLINT: this process has memory of its own.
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
    ::prctl(PR_GET_CHILD_SUBREAPER, &m_before);
    checked(::prctl(PR_SET_CHILD_SUBREAPER, 1), "cannot adopt a process");
}

adoption::~adoption() {
    ::prctl(PR_SET_CHILD_SUBREAPER, m_before);
}

signals_blocked::signals_blocked() {
    sigset_t all;
    sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, &m_before);
}

signals_blocked::~signals_blocked() {
    ::pthread_sigmask(SIG_SETMASK, &m_before, nullptr);
}

int own_pid() {
    return ::getpid();
}

int parent_pid() {
    return ::getppid();
}

int own_thread_id() {
    return static_cast<int>(::syscall(SYS_gettid));
}

environment own_environment() {
    environment variables;
    for (char** entry = environ; *entry != nullptr; ++entry) {
        const std::string_view text(*entry);
        if (const auto at = text.find('='); at != std::string_view::npos) {
            variables.emplace(text.substr(0, at), text.substr(at + 1));
        }
    }
    return variables;
}

void lead_process_group() {
    ::setpgid(0, 0);
}

descriptor open_exit_signal(int pid) {
    return descriptor(static_cast<int>(::syscall(pidfd_open_call, pid, 0)));
}

void signal_process(int pid, int signal) {
    if (pid > 1) {
        ::kill(pid, signal);
    }
}

void signal_group(int pid, int signal) {
    if (pid > 1) {
        ::kill(::getpgid(pid) == pid ? -pid : pid, signal);
    }
}

int stack_signal() {
    return SIGRTMIN + 7;
}

int prompt_signal() {
    return SIGRTMIN + 8;
}

void signal_main_thread(int signal) {
    ::syscall(SYS_tgkill, ::getpid(), ::getpid(), signal);
}

std::string describe_exit(int code) {
    if (code == unknown_exit) {
        return "was killed or ended abruptly; the system does not tell which";
    }
    return code < 0 ? "was killed by " + signal_name(-code)
                    : "exited with code " + std::to_string(code);
}

std::string signal_name(int signal) {
    static const std::map<int, std::string> names = {
        {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},
        {SIGTRAP, "SIGTRAP"}, {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},
        {SIGKILL, "SIGKILL"}, {SIGUSR1, "SIGUSR1"}, {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"},
        {SIGPIPE, "SIGPIPE"}, {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"}, {SIGXCPU, "SIGXCPU"},
        {SIGXFSZ, "SIGXFSZ"}, {SIGSYS, "SIGSYS"}};
    const auto found = names.find(signal);
    return found != names.end() ? found->second : "signal " + std::to_string(signal);
}

std::optional<int> peek_at_child(int pid) {
    siginfo_t info{};
    if (::waitid(P_PID, static_cast<id_t>(pid), &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
        info.si_pid == 0) {
        return std::nullopt;
    }
    return info.si_code == CLD_EXITED ? info.si_status : -info.si_status;
}

bool exists(int pid) {
    return ::kill(pid, 0) == 0 || errno != ESRCH;
}

bool try_reap(int pid) {
    return ::waitpid(pid, nullptr, WNOHANG) != 0;
}

void kill_and_reap(int pid) {
    // Checked first: if it is no longer our child, the number may be somebody else's.
    if (!try_reap(pid)) {
        signal_process(pid, SIGKILL);
        reap(pid);
    }
}

void raise_descriptor_limit() {
    rlimit limit{};
    if (::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 16384));
        ::setrlimit(RLIMIT_NOFILE, &limit);
    }
}

} // namespace xspawn::os
