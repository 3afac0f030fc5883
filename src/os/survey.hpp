// What the system tells about processes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace xspawn::os {

struct process_facts {
    int pid = 0;
    std::string name; // Of its program, cut to 15 bytes.
    int parent = 0;
    int group = 0;
    std::uint64_t started = 0; // With the pid, this identifies a process for good.
    double cpu_seconds = 0;
    std::size_t resident_bytes = 0;
    // What Windows has charged against its commit limit. That includes every copy-on-write view in
    // full, whether or not it has been touched. The other systems have no such limit, and give 0.
    std::size_t committed_bytes = 0;
    bool has_ended = false;
    // Or minus the signal; if it has ended, and the system shows that.
    std::optional<int> exit_code;
};

std::optional<process_facts> facts_of(int pid);
bool shows_exit_codes();
// Empty on Windows, where the system itself ends what descends from workers.
std::vector<process_facts> all_processes();
bool has_handler(int pid, int signal);
// Whether the process was started with this NAME=value entry in its environment.
bool started_with(int pid, std::string_view entry);

// What a descriptor of a process refers to, such as "pipe:[12]"; empty if that cannot be told.
std::string file_behind(int pid, int fd);

std::vector<int> own_descriptors();
// Only with jobs.
std::filesystem::path own_program();
// How often this thread has had to wait, and how often it has lost its processor; if that is known.
std::optional<std::pair<long, long>> thread_switches();

// These three serve forks, and do nothing on other systems than Linux.
std::vector<int> own_threads();
void name_thread(int thread, const std::string& name);
// What this process's descriptors refer to, such as "/dev/nvidia0" or "socket:[12]".
std::vector<std::string> open_files();

struct shared_region {
    std::uintptr_t start = 0;
    std::uintptr_t end = 0;
    std::uint64_t offset = 0;
    bool writable = false;
    std::string path; // Not a file's, if that is unknown, removed or there never was one.
    int fd = -1;      // A descriptor of that file, if this process has one.
};
// This process's mappings whose writes other processes see.
std::vector<shared_region> shared_regions();

// What a child inherits besides the environment: user, umask, limits, priority, processors.
std::string inherited_traits();
// Changes when the file or folder does.
std::int64_t change_stamp(const std::filesystem::path& path);

struct memory_kills {
    std::uint64_t count = 0;
    bool whole_host = true; // Otherwise the count is of this process's control group.
};
memory_kills count_memory_kills();

} // namespace xspawn::os
