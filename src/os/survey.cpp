#include "os/survey.hpp"

#include "os/process.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>

namespace xspawn::os {
namespace fs = std::filesystem;
namespace {

std::string proc_file(int pid, const char* name) {
    return read_file("/proc/" + std::to_string(pid) + "/" + name);
}

std::vector<int> numbers_in(const char* folder) {
    std::vector<int> numbers;
    std::error_code error;
    for (fs::directory_iterator at(folder, error); !error && at != fs::directory_iterator();
         at.increment(error)) {
        const auto name = at->path().filename().string();
        if (name.find_first_not_of("0123456789") == std::string::npos) {
            numbers.push_back(std::stoi(name));
        }
    }
    return numbers;
}

// The rest of the first line that holds `key`.
std::optional<std::string> after(const std::string& text, std::string_view key) {
    const auto at = text.find(key);
    if (at == std::string::npos) {
        return std::nullopt;
    }
    const auto start = at + key.size();
    return text.substr(start, text.find('\n', start) - start);
}

std::uint64_t number(const std::string& text) {
    return std::strtoull(text.c_str(), nullptr, 10);
}

// The words after the name.
std::vector<std::string> fields_of(const std::string& stat) {
    std::istringstream stream(stat.substr(stat.rfind(')') + 1));
    return {std::istream_iterator<std::string>(stream), {}};
}

} // namespace

bool shows_exit_codes() {
    // gVisor has 0 in all the last fields, of which the one before the exit code is an address.
    static const auto own = fields_of(proc_file(own_pid(), "stat"));
    return own.size() >= 50 && own[48] != "0";
}

std::optional<process_facts> facts_of(int pid) {
    const auto text = proc_file(pid, "stat");
    const auto name_end = text.rfind(')');
    if (name_end == std::string::npos) {
        return std::nullopt;
    }
    const auto words = fields_of(text);
    // Numbered as in proc(5), where the first word after the name is field 3.
    const auto field = [&](std::size_t n) {
        return n - 3 < words.size() ? number(words[n - 3]) : 0;
    };
    process_facts facts;
    facts.pid = pid;
    facts.name = text.substr(0, name_end).substr(text.find('(') + 1);
    facts.parent = static_cast<int>(field(4));
    facts.group = static_cast<int>(field(5));
    facts.started = field(22);
    facts.cpu_seconds =
        static_cast<double>(field(14) + field(15)) / static_cast<double>(::sysconf(_SC_CLK_TCK));
    facts.resident_bytes = field(24) * static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    // A main thread that has ended before the others also shows as a zombie.
    facts.has_ended = !words.empty() && (words[0] == "Z" || words[0] == "X") && field(20) <= 1;
    if (facts.has_ended && shows_exit_codes()) {
        const auto status = static_cast<int>(field(52));
        facts.exit_code = WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
    }
    return facts;
}

std::vector<process_facts> all_processes() {
    std::vector<process_facts> processes;
    for (const int pid : numbers_in("/proc")) {
        if (const auto facts = facts_of(pid)) {
            processes.push_back(*facts);
        }
    }
    return processes;
}

bool has_handler(int pid, int signal) {
    const auto mask = after(proc_file(pid, "status"), "SigCgt:").value_or("0");
    return ((std::strtoull(mask.c_str(), nullptr, 16) >> static_cast<unsigned>(signal - 1)) & 1U) !=
           0;
}

bool started_with(int pid, std::string_view entry) {
    return ('\0' + proc_file(pid, "environ")).find('\0' + std::string(entry) + '\0') !=
           std::string::npos;
}

std::string file_behind(int pid, int fd) {
    std::error_code error;
    return fs::read_symlink("/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd), error);
}

fs::path own_program() {
    return fs::read_symlink("/proc/self/exe");
}

std::vector<int> own_threads() {
    return numbers_in("/proc/self/task");
}

std::vector<int> own_descriptors() {
    auto fds = numbers_in("/proc/self/fd");
    std::erase_if(fds, [](int fd) { return ::fcntl(fd, F_GETFD) < 0; }); // The listing's own.
    return fds;
}

void name_thread(int thread, const std::string& name) {
    std::ofstream("/proc/self/task/" + std::to_string(thread) + "/comm") << name;
}

std::vector<std::string> other_threads() {
    std::vector<std::string> names;
    for (const int thread : own_threads()) {
        if (thread != own_thread_id()) {
            const auto name = proc_file(thread, "comm");
            names.push_back(name.substr(0, name.find('\n')));
        }
    }
    return names;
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

std::vector<shared_region> shared_regions() {
    std::map<std::pair<std::string, std::uint64_t>, int> fds;
    for (const int fd : own_descriptors()) {
        struct stat status{};
        if (::fstat(fd, &status) == 0 && S_ISREG(status.st_mode)) {
            fds.try_emplace({file_behind(own_pid(), fd), status.st_ino}, fd);
        }
    }
    std::vector<shared_region> regions;
    std::istringstream lines(read_file("/proc/self/maps"));
    for (std::string line; std::getline(lines, line);) {
        const auto flags = line.substr(line.find(' ') + 1, 4);
        if (!flags.ends_with('s')) {
            continue;
        }
        auto& region = regions.emplace_back();
        std::istringstream words(line);
        std::string skipped;
        std::uint64_t inode = 0;
        char dash = 0;
        words >> std::hex >> region.start >> dash >> region.end >> skipped >> region.offset >>
            skipped >> std::dec >> inode >> std::ws;
        std::getline(words, region.path);
        region.writable = flags[1] == 'w';
        if (const auto found = fds.find({region.path, inode}); found != fds.end()) {
            region.fd = found->second;
        }
    }
    return regions;
}

std::string inherited_traits() {
    const auto status = read_file("/proc/thread-self/status");
    std::string traits = std::to_string(::getpriority(PRIO_PROCESS, 0));
    for (const auto* key : {"Umask:", "Uid:", "Gid:", "Groups:", "Cpus_allowed:"}) {
        traits += after(status, key).value_or("");
    }
    return traits + read_file("/proc/self/limits");
}

std::int64_t change_stamp(const std::string& path) {
    struct stat status{};
    if (::stat(path.c_str(), &status) != 0) {
        return 0;
    }
    return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec + status.st_size;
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

} // namespace xspawn::os
