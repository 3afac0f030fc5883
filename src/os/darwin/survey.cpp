// All that is particular to macOS. It has been compiled, and never run.

#include "os/survey.hpp"

#include "os/posix/parts.hpp"

#include <fcntl.h>
#include <libproc.h>
#include <mach/mach_time.h>
#include <mach/vm_inherit.h>
#include <mach/vm_prot.h>
#include <pthread.h>
#include <sys/param.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

namespace xspawn::os {

namespace {

// Unlike libproc, this also knows processes that have ended and not been reaped.
std::optional<kinfo_proc> entry_of(int pid) {
    std::array name{CTL_KERN, KERN_PROC, KERN_PROC_PID, pid};
    kinfo_proc entry{};
    std::size_t size = sizeof entry;
    const bool is_there = ::sysctl(name.data(), name.size(), &entry, &size, nullptr, 0) == 0;
    return is_there && size == sizeof entry ? std::optional(entry) : std::nullopt;
}

template <class Item>
std::vector<Item> list(auto ask) {
    constexpr std::size_t for_new_ones = 64;
    std::vector<Item> items((std::max(ask(nullptr, 0), 0) / sizeof(Item)) + for_new_ones);
    const int bytes = ask(items.data(), static_cast<int>(items.size() * sizeof(Item)));
    items.resize(std::max(bytes, 0) / sizeof(Item));
    return items;
}

} // namespace

std::optional<process_facts> facts_of(int pid) {
    const auto entry = entry_of(pid);
    if (!entry) {
        return std::nullopt;
    }
    const auto& start = entry->kp_proc.p_starttime;
    process_facts facts{.pid = pid,
                        .name = entry->kp_proc.p_comm,
                        .parent = entry->kp_eproc.e_ppid,
                        .group = entry->kp_eproc.e_pgid,
                        .started = (start.tv_sec * 1'000'000ULL) + start.tv_usec,
                        .has_ended = entry->kp_proc.p_stat == SZOMB};
    if (proc_taskinfo task{}; ::proc_pidinfo(pid, PROC_PIDTASKINFO, 0, &task, sizeof task) > 0) {
        mach_timebase_info_data_t tick{};
        ::mach_timebase_info(&tick);
        const auto ticks = static_cast<double>(task.pti_total_user + task.pti_total_system);
        facts.cpu_seconds = ticks * tick.numer / tick.denom / 1e9;
        facts.resident_bytes = task.pti_resident_size;
    }
    return facts;
}

std::vector<process_facts> all_processes() {
    std::vector<process_facts> processes;
    for (const int pid : list<pid_t>([](void* into, int size) {
             return ::proc_listpids(PROC_UID_ONLY, ::geteuid(), into, size);
         })) {
        if (const auto facts = pid > 0 ? facts_of(pid) : std::nullopt) {
            processes.push_back(*facts);
        }
    }
    return processes;
}

bool has_handler(int pid, int signal) {
    const auto entry = entry_of(pid);
    return entry && (entry->kp_proc.p_sigcatch & (1U << (signal - 1))) != 0;
}

bool started_with(int pid, std::string_view entry) {
    // Its arguments and then its environment, each ended by a NUL.
    std::array name{CTL_KERN, KERN_PROCARGS2, pid};
    std::size_t size = 0;
    ::sysctl(name.data(), name.size(), nullptr, &size, nullptr, 0);
    std::string text(size, '\0');
    return ::sysctl(name.data(), name.size(), text.data(), &size, nullptr, 0) == 0 &&
           text.find('\0' + std::string(entry) + '\0') != std::string::npos;
}

std::string file_behind(int pid, int fd) {
    std::array<char, MAXPATHLEN> path{};
    return pid == ::getpid() && ::fcntl(fd, F_GETPATH, path.data()) == 0 ? path.data() : "";
}

std::vector<int> own_descriptors() {
    std::vector<int> fds;
    for (const auto& each : list<proc_fdinfo>([](void* into, int size) {
             return ::proc_pidinfo(::getpid(), PROC_PIDLISTFDS, 0, into, size);
         })) {
        fds.push_back(each.proc_fd);
    }
    return fds;
}

std::vector<shared_region> shared_regions() {
    std::vector<shared_region> regions;
    proc_regionwithpathinfo found{};
    const auto& region = found.prp_prinfo;
    for (std::uint64_t at = 0;
         ::proc_pidinfo(::getpid(), PROC_PIDREGIONPATHINFO, at, &found, sizeof found) > 0;) {
        at = region.pri_address + region.pri_size;
        if (region.pri_inheritance == VM_INHERIT_SHARE) {
            regions.push_back({region.pri_address, at, region.pri_offset,
                               (region.pri_protection & VM_PROT_WRITE) != 0,
                               found.prp_vip.vip_path});
        }
    }
    return regions;
}

int own_thread_id() {
    std::uint64_t id = 0;
    ::pthread_threadid_np(nullptr, &id);
    return static_cast<int>(id);
}

std::int64_t modified_at(const struct stat& status) {
    return (status.st_mtimespec.tv_sec * 1'000'000'000) + status.st_mtimespec.tv_nsec;
}

} // namespace xspawn::os
