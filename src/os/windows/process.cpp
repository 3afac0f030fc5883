#include "os/process.hpp"

#include "os/clock.hpp"
#include "os/platform.hpp"
#include "os/program.hpp"
#include "os/survey.hpp"
#include "os/windows/handles.hpp"

#include <psapi.h>
#include <winternl.h>

// The C runtime's own splitting. CommandLineToArgvW would load the whole shell into each worker.
extern "C" int __wgetmainargs(int*, wchar_t***, wchar_t***, int, int*); // NOLINT

namespace xspawn::os {
namespace {

std::uint64_t ticks(FILETIME time) {
    return (std::uint64_t{time.dwHighDateTime} << 32U) + time.dwLowDateTime;
}

} // namespace

const platform this_platform{.name = "Windows",
                             .program_suffix = ".exe",
                             .list_separator = ';',
                             .home_variable = "USERPROFILE"};

int own_pid() {
    return static_cast<int>(::GetCurrentProcessId());
}

int parent_pid() {
    PROCESS_BASIC_INFORMATION own{};
    ::NtQueryInformationProcess(::GetCurrentProcess(), ProcessBasicInformation, &own, sizeof own,
                                nullptr);
    return static_cast<int>(own.InheritedFromUniqueProcessId);
}

int own_thread_id() {
    return static_cast<int>(::GetCurrentThreadId());
}

std::vector<std::string> own_arguments(int count, char** /*in the code page*/) {
    wchar_t** given = nullptr;
    wchar_t** variables = nullptr;
    int mode = 0;
    ::__wgetmainargs(&count, &given, &variables, 0, &mode);
    std::vector<std::string> arguments;
    for (const auto* each : std::span(given, static_cast<std::size_t>(count))) {
        arguments.push_back(narrow(each));
    }
    return arguments;
}

environment own_environment() {
    environment variables;
    wchar_t* block = ::GetEnvironmentStringsW();
    for (std::wstring_view entry = block; !entry.empty(); entry = entry.data() + entry.size() + 1) {
        // Those that start with = hold the current folder of each drive.
        if (const auto at = entry.find(L'='); at != 0 && at != entry.npos) {
            std::wstring name(entry.substr(0, at));
            const int size = static_cast<int>(at);
            ::LCMapStringW(LOCALE_INVARIANT, LCMAP_UPPERCASE, entry.data(), size, name.data(),
                           size);
            variables.emplace(narrow(name), narrow(entry.substr(at + 1)));
        }
    }
    ::FreeEnvironmentStringsW(block);
    return variables;
}

void set_variable(const std::string& name, const std::string& value) {
    ::_wputenv_s(wide(name).c_str(), wide(value).c_str());
}

std::string find_program(const std::string& name, const environment& variables) {
    const auto path = wide(variables.contains("PATH") ? variables.at("PATH") : "");
    std::wstring found(32768, L'\0');
    found.resize(::SearchPathW(path.c_str(), wide(name).c_str(), L".exe",
                               static_cast<DWORD>(found.size()), found.data(), nullptr));
    return narrow(found);
}

std::tm local_parts(std::time_t time) {
    std::tm parts{};
    ::localtime_s(&parts, &time);
    return parts;
}

void lead_process_group() {}
void raise_descriptor_limit() {}

std::optional<int> exit_code_of_process(HANDLE process) {
    DWORD code = 0;
    if (::WaitForSingleObject(process, 0) != WAIT_OBJECT_0 ||
        !::GetExitCodeProcess(process, &code)) {
        return std::nullopt;
    }
    const auto number = static_cast<int>(code);
    // sys.exit(-1) is no signal.
    return code == terminated                         ? -SIGTERM
           : number < 0 && !is_exception_code(number) ? number & 0xFF
                                                      : number;
}

bool shows_exit_codes() {
    return true;
}

std::optional<process_facts> facts_of(int pid) {
    const handle process(::OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION | SYNCHRONIZE, FALSE,
                                       static_cast<DWORD>(pid)));
    FILETIME created{};
    FILETIME ended{};
    FILETIME system{};
    FILETIME user{};
    if (!::GetProcessTimes(process.get(), &created, &ended, &system, &user)) {
        return std::nullopt;
    }
    PROCESS_MEMORY_COUNTERS_EX memory{};
    ::GetProcessMemoryInfo(process.get(), reinterpret_cast<PROCESS_MEMORY_COUNTERS*>(&memory),
                           sizeof memory);
    const auto code = exit_code_of_process(process.get());
    return process_facts{.pid = pid,
                         .started = ticks(created),
                         .cpu_seconds = static_cast<double>(ticks(system) + ticks(user)) / 1e7,
                         .resident_bytes = memory.WorkingSetSize,
                         .committed_bytes = memory.PrivateUsage,
                         .has_ended = code.has_value(),
                         .exit_code = code};
}

bool exists(int pid) {
    return facts_of(pid).has_value();
}

std::vector<process_facts> all_processes() {
    return {};
}

bool has_handler(int /*pid*/, int /*signal*/) {
    return false;
}

bool started_with(int /*pid*/, std::string_view /*entry*/) {
    return false;
}

std::string file_behind(int pid, int fd) {
    auto* file = pid == own_pid() ? handle_of(fd) : INVALID_HANDLE_VALUE;
    if (::GetFileType(file) != FILE_TYPE_DISK) {
        return {};
    }
    std::wstring path(32768, L'\0');
    path.resize(::GetFinalPathNameByHandleW(file, path.data(), static_cast<DWORD>(path.size()), 0));
    constexpr std::wstring_view verbatim = L"\\\\?\\";
    const bool is_plain = path.size() < MAX_PATH && path.find(L':') == verbatim.size() + 1;
    return narrow(is_plain ? path.substr(verbatim.size()) : path);
}

std::vector<int> own_descriptors() {
    constexpr int most = 8192;
    std::vector<int> fds;
    for (int fd = 0; fd < most; ++fd) {
        if (handle_of(fd) != INVALID_HANDLE_VALUE) {
            fds.push_back(fd);
        }
    }
    return fds;
}

std::string inherited_traits() {
    DWORD_PTR processors = 0;
    DWORD_PTR all = 0;
    ::GetProcessAffinityMask(::GetCurrentProcess(), &processors, &all);
    return std::to_string(processors);
}

} // namespace xspawn::os
