#include "os/process.hpp"

#include "os/posix/parts.hpp"
#include "os/survey.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

extern "C" char** environ; // NOLINT: not every system declares it.

namespace xspawn::os {
namespace {

std::vector<char*> pointers_to(const std::vector<std::string>& words) {
    std::vector<char*> pointers;
    pointers.reserve(words.size() + 1);
    for (const auto& word : words) {
        pointers.push_back(const_cast<char*>(word.c_str()));
    }
    pointers.push_back(nullptr);
    return pointers;
}

} // namespace

exec_arguments::exec_arguments(const command& what) : arguments(pointers_to(what.arguments)) {
    // Asked first: emulators and ThreadSanitizer make vfork a fork, which loses the child's error.
    checked(::access(what.arguments.at(0).c_str(), X_OK), "cannot run " + what.arguments[0]);
    for (const auto& [name, value] : what.variables) {
        entries.push_back(name);
        entries.back().append("=").append(value);
    }
    variables = pointers_to(entries);
    fds.reserve(what.fds.size());
    for (const int fd : what.fds) {
        fds.emplace_back(checked(::fcntl(fd, F_DUPFD_CLOEXEC, static_cast<int>(what.fds.size())),
                                 "cannot copy a descriptor"));
    }
    sigemptyset(&mask);
    if (what.holds_interrupts) {
        sigaddset(&mask, SIGINT);
    }
}

void reap(int pid) {
    while (::waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
    }
}

int own_pid() {
    return ::getpid();
}

int parent_pid() {
    return ::getppid();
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

std::optional<int> peek_at_child(int pid) {
    siginfo_t info{};
    if (::waitid(P_PID, static_cast<id_t>(pid), &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
        info.si_pid == 0) {
        return std::nullopt;
    }
    return info.si_code == CLD_EXITED ? info.si_status : -info.si_status;
}

bool await_child(int pid) {
    siginfo_t info{};
    return ::waitid(P_PID, static_cast<id_t>(pid), &info, WEXITED | WNOWAIT) == 0 || errno != EINTR;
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

std::int64_t change_stamp(const std::filesystem::path& path) {
    struct stat status{};
    return ::stat(path.c_str(), &status) == 0 ? modified_at(status) + status.st_size : 0;
}

void raise_descriptor_limit() {
    rlimit limit{};
    if (::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        // macOS has a lower limit than the one that it tells of.
        for (auto wanted = std::min<rlim_t>(limit.rlim_max, 16384); wanted > limit.rlim_cur;
             wanted /= 2) {
            if (const rlimit higher{wanted, limit.rlim_max};
                ::setrlimit(RLIMIT_NOFILE, &higher) == 0) {
                break;
            }
        }
    }
}

} // namespace xspawn::os
