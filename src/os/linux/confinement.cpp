#include "os/confinement.hpp"

#include "os/descriptor.hpp"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace xspawn::os {
namespace {

// The headers that wheels are built with are older than these calls, whose numbers are the same
// on all processors.
constexpr long clone3_call = 435;
constexpr long create_ruleset_call = 444;
constexpr long add_rule_call = 445;
constexpr long restrict_self_call = 446;

// Landlock's rights: to write a file, and to remove or make each kind of entry in a folder.
constexpr std::uint64_t writing = (1U << 1U) | 0x1ff0U;
constexpr std::uint64_t truncating = 1U << 14U; // It is known from version 3 on.

struct __attribute__((packed)) path_rule {
    std::uint64_t allowed;
    std::int32_t folder;
};

void confine_files() {
    constexpr unsigned ask_version = 1;
    constexpr int beneath_path = 1;
    const long version = ::syscall(create_ruleset_call, nullptr, 0, ask_version);
    if (version < 1) {
        return;
    }
    const std::uint64_t rights = version >= 3 ? writing | truncating : writing;
    const descriptor rules(
        static_cast<int>(::syscall(create_ruleset_call, &rights, sizeof rights, 0)));
    const auto allow = [&](const char* path) {
        const descriptor folder(::open(path, O_PATH | O_CLOEXEC));
        const path_rule rule{rights, folder.get()};
        return ::syscall(add_rule_call, rules.get(), beneath_path, &rule, 0) == 0;
    };
    // NVIDIA's driver names its threads through their files.
    allow("/proc/self/task");
    // A GPU's driver, /dev/null, and the semaphores and shared memory of runtimes are there.
    if (allow("/dev")) {
        ::syscall(restrict_self_call, rules.get(), 0);
    }
}

void confine_calls() {
    constexpr std::uint32_t refusal = SECCOMP_RET_ERRNO | EPERM;
    std::vector<sock_filter> program{
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
    const auto answer = [&](long call, std::uint32_t result) {
        program.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<__u32>(call), 0, 1));
        program.push_back(BPF_STMT(BPF_RET | BPF_K, result));
    };
    for (const long call : {SYS_connect, SYS_bind, SYS_execve, SYS_execveat}) {
        answer(call, refusal);
    }
#ifdef SYS_fork
    answer(SYS_fork, refusal);
    answer(SYS_vfork, refusal);
#endif
    // A filter cannot read clone3's flags. The C library then falls back on clone.
    answer(clone3_call, SECCOMP_RET_ERRNO | ENOSYS);
    // clone may make only threads.
    program.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 0, 3));
    program.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)));
    program.push_back(BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, CLONE_THREAD, 1, 0));
    program.push_back(BPF_STMT(BPF_RET | BPF_K, refusal));
    program.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
    const sock_fprog filter{static_cast<unsigned short>(program.size()), program.data()};
    ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter);
}

} // namespace

void confine() {
    if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0) {
        confine_files();
        confine_calls();
    }
}

} // namespace xspawn::os
