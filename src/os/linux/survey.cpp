// What darwin/survey.cpp does on macOS. It stands in for that in a portable build on Linux.

#include "os/survey.hpp"

#include "os/linux/proc.hpp"
#include "os/posix/parts.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

namespace xspawn::os {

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

std::vector<int> own_descriptors() {
    auto fds = numbers_in("/proc/self/fd");
    std::erase_if(fds, [](int fd) { return ::fcntl(fd, F_GETFD) < 0; }); // The listing's own.
    return fds;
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

int own_thread_id() {
    return static_cast<int>(::syscall(SYS_gettid));
}

std::int64_t modified_at(const struct stat& status) {
    return (status.st_mtim.tv_sec * 1'000'000'000) + status.st_mtim.tv_nsec;
}

} // namespace xspawn::os
