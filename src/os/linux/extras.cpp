// What Linux alone tells.

#include "os/files.hpp"
#include "os/folder.hpp"
#include "os/linux/proc.hpp"
#include "os/network.hpp"
#include "os/posix/parts.hpp"
#include "os/survey.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

namespace xspawn::os {

bool shows_exit_codes() {
    // gVisor has 0 in all the last fields, of which the one before the exit code is an address.
    static const auto own = fields_of(proc_file(own_pid(), "stat"));
    return own.size() >= 50 && own[48] != "0";
}

fs::path own_program() {
    return fs::read_symlink("/proc/self/exe");
}

std::vector<int> own_threads() {
    return numbers_in("/proc/self/task");
}

void name_thread(int thread, const std::string& name) {
    std::ofstream("/proc/self/task/" + std::to_string(thread) + "/comm") << name;
}

std::vector<std::string> open_files() {
    std::vector<std::string> files;
    for (const int fd : own_descriptors()) {
        if (auto target = file_behind(own_pid(), fd); !target.empty()) {
            files.push_back(std::move(target));
        }
    }
    return files;
}

std::optional<std::pair<long, long>> thread_switches() {
    rusage usage{};
    ::getrusage(RUSAGE_THREAD, &usage);
    return std::pair(usage.ru_nvcsw, usage.ru_nivcsw);
}

std::string inherited_traits() {
    const auto status = read_file("/proc/thread-self/status");
    std::string traits = std::to_string(::getpriority(PRIO_PROCESS, 0));
    for (const auto* key : {"Umask:", "Uid:", "Gid:", "Groups:", "Cpus_allowed:"}) {
        traits += after(status, key).value_or("");
    }
    return traits + read_file("/proc/self/limits");
}

memory_kills count_memory_kills() {
    const auto groups = read_file("/proc/self/cgroup");
    const auto unified = after(groups, "0::").value_or("");
    const auto legacy = after(groups, ":memory:").value_or("");
    for (const auto& path : {"/sys/fs/cgroup" + unified + "/memory.events",
                             "/sys/fs/cgroup/memory" + legacy + "/memory.oom_control"}) {
        if (const auto count = after(read_file(path), "\noom_kill ")) {
            return {number(*count), false};
        }
    }
    return {number(after(read_file("/proc/vmstat"), "\noom_kill ").value_or("0")), true};
}

void remove_remains_of(int pid) {
    const auto name = std::to_string(pid) + "_" + std::to_string(::getuid());
    ::unlink(("/dev/shm/__KMP_REGISTERED_LIB_" + name).c_str());
}

std::filesystem::path shared_memory_root() {
    return "/dev/shm";
}

std::string host_identity() {
    const auto boot = read_file("/proc/sys/kernel/random/boot_id");
    return boot.empty() ? host_name() : boot.substr(0, boot.find('\n'));
}

} // namespace xspawn::os
