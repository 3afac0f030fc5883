#include "os/process.hpp"

#include "os/network.hpp"
#include "os/platform.hpp"
#include "os/posix/parts.hpp"
#include "os/survey.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <system_error>

namespace xspawn::os {

namespace {

std::atomic<pthread_t> main_thread{}; // NOLINT

} // namespace

const platform this_platform{.name = "macOS and in the portable build",
                             .atomic_write = _POSIX_PIPE_BUF};

int spawn(const command& what) {
    const exec_arguments given(what);
    posix_spawn_file_actions_t actions{};
    ::posix_spawn_file_actions_init(&actions);
    int next = 0;
    for (const auto& fd : given.fds) {
        ::posix_spawn_file_actions_adddup2(&actions, fd.get(), next++);
    }
    for (const int fd : own_descriptors()) {
        if (fd >= next && (::fcntl(fd, F_GETFD) & FD_CLOEXEC) == 0) {
            // Replaced first: closing would fail if another thread has just done so.
            ::posix_spawn_file_actions_adddup2(&actions, 0, fd);
            ::posix_spawn_file_actions_addclose(&actions, fd);
        }
    }
    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_t attributes{};
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setsigmask(&attributes, &given.mask);
    ::posix_spawnattr_setsigdefault(&attributes, &all);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                                POSIX_SPAWN_SETSIGDEF);
    pid_t pid = 0;
    const int error = ::posix_spawn(&pid, given.arguments[0], &actions, &attributes,
                                    given.arguments.data(), given.variables.data());
    ::posix_spawnattr_destroy(&attributes);
    ::posix_spawn_file_actions_destroy(&actions);
    if (error != 0) {
        throw std::system_error(error, std::generic_category(), "cannot run " + what.arguments[0]);
    }
    return pid;
}

// Both are ignored by default, and mean nothing to a process without a terminal or urgent data.
int stack_signal() {
    return SIGWINCH;
}

int prompt_signal() {
    return SIGURG;
}

void note_main_thread() {
    main_thread = ::pthread_self();
}

void signal_main_thread(int signal) {
    if (const pthread_t thread = main_thread; thread != pthread_t{}) {
        ::pthread_kill(thread, signal);
    }
}

bool shows_exit_codes() {
    return false;
}

std::string inherited_traits() {
    const auto mask = ::umask(077); // It can only be read by setting it. This one errs to safety.
    ::umask(mask);
    std::string traits;
    const auto add = [&](auto number) { traits += std::to_string(number) + " "; };
    add(mask);
    add(::getpriority(PRIO_PROCESS, 0));
    add(::geteuid());
    add(::getegid());
    for (int resource = 0; resource < RLIM_NLIMITS; ++resource) {
        rlimit limit{};
        ::getrlimit(resource, &limit);
        add(limit.rlim_cur);
    }
    return traits;
}

std::string host_identity() {
    return host_name();
}

} // namespace xspawn::os
