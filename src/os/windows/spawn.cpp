// Starting and reaping. A child has a job object in place of a process group, and an event in place
// of SIGINT, which others find by its pid.

#include "os/process.hpp"
#include "os/windows/handles.hpp"

#include <mutex>

namespace xspawn::os {
namespace {

// As the C runtime splits a command line.
std::wstring quoted(const std::string& argument) {
    std::wstring result = L"\"";
    std::size_t slashes = 0;
    for (const wchar_t letter : wide(argument)) {
        result.append(letter == L'"' ? slashes + 1 : 0, L'\\').push_back(letter);
        slashes = letter == L'\\' ? slashes + 1 : 0;
    }
    return result.append(slashes, L'\\') + L"\" ";
}

// From which the child's C runtime makes its descriptors: a count, their flags, their handles.
std::string descriptor_table(const std::vector<HANDLE>& handles) {
    constexpr char is_open = 0x01;
    constexpr char is_pipe = 0x08;
    constexpr char is_device = 0x40;
    const auto count = static_cast<int>(handles.size());
    std::string table(reinterpret_cast<const char*>(&count), sizeof count);
    for (auto* each : handles) {
        const auto type = ::GetFileType(each);
        table += static_cast<char>(is_open | (type == FILE_TYPE_PIPE ? is_pipe : 0) |
                                   (type == FILE_TYPE_CHAR ? is_device : 0));
    }
    return table.append(reinterpret_cast<const char*>(handles.data()),
                        handles.size() * sizeof(HANDLE));
}

// Only this process has its handle, so all in it are killed when this one ends in any way.
handle make_job() {
    handle job(::CreateJobObjectW(nullptr, nullptr));
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
    // The second keeps a crash from waiting behind a dialog.
    limits.BasicLimitInformation.LimitFlags =
        JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION;
    require(::SetInformationJobObject(job.get(), JobObjectExtendedLimitInformation, &limits,
                                      sizeof limits),
            "cannot make a job object");
    return job;
}

bool is_empty(const handle& job) {
    JOBOBJECT_BASIC_ACCOUNTING_INFORMATION counts{};
    ::QueryInformationJobObject(job.get(), JobObjectBasicAccountingInformation, &counts,
                                sizeof counts, nullptr);
    return counts.ActiveProcesses == 0;
}

// While its handle is held, a child's pid is not used again and its exit code is kept.
struct children {
    std::mutex mutex;
    std::map<int, handle> held;
    // By pid, the latest last. One is kept while anything that its child has started lives.
    std::multimap<int, handle> jobs;
};

children& unreaped() {
    static auto* all = new children; // Threads reap until the very end.
    return *all;
}

} // namespace

int spawn(const command& what) {
    std::wstring line;
    for (const auto& argument : what.arguments) {
        line += quoted(argument);
    }
    std::wstring variables;
    for (const auto& [name, value] : what.variables) {
        variables.append(wide(name)).append(L"=").append(wide(value)).push_back(L'\0');
    }
    variables.push_back(L'\0');
    std::vector<descriptor> copies;
    std::vector<HANDLE> handles;
    for (const int fd : what.fds) {
        handles.push_back(handle_of(copies.emplace_back(duplicate(fd)).get()));
        ::SetHandleInformation(handles.back(), HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);
    }
    auto table = descriptor_table(handles);

    SIZE_T size = 0;
    ::InitializeProcThreadAttributeList(nullptr, 2, 0, &size);
    std::vector<char> room(size);
    STARTUPINFOEXW start{{.cb = sizeof start,
                          .dwFlags = STARTF_USESTDHANDLES,
                          .cbReserved2 = static_cast<WORD>(table.size()),
                          .lpReserved2 = reinterpret_cast<BYTE*>(table.data()),
                          .hStdInput = handles.at(0),
                          .hStdOutput = handles.at(1),
                          .hStdError = handles.at(2)},
                         reinterpret_cast<LPPROC_THREAD_ATTRIBUTE_LIST>(room.data())};
    const auto set = [&](DWORD_PTR attribute, std::span<HANDLE> values) {
        return ::UpdateProcThreadAttribute(start.lpAttributeList, 0, attribute, values.data(),
                                           values.size_bytes(), nullptr, nullptr);
    };
    constexpr DWORD_PTR job_list = 0x2000D;
    auto group = make_job();
    auto* job = group.get();
    // Ctrl-C does not reach a new group. Without a console of ours, each child would open a window.
    const DWORD console = what.outlives_us        ? DETACHED_PROCESS
                          : ::GetConsoleCP() == 0 ? CREATE_NO_WINDOW
                                                  : 0;
    const DWORD flags = EXTENDED_STARTUPINFO_PRESENT | CREATE_UNICODE_ENVIRONMENT |
                        CREATE_SUSPENDED | CREATE_NEW_PROCESS_GROUP | console;
    const auto failure = "cannot run " + what.arguments.at(0);
    const auto program = wide(what.arguments[0]);
    PROCESS_INFORMATION made{};
    require(::InitializeProcThreadAttributeList(start.lpAttributeList, 2, 0, &size) &&
                set(PROC_THREAD_ATTRIBUTE_HANDLE_LIST, handles) &&
                (what.outlives_us || set(job_list, {&job, 1})) &&
                ::CreateProcessW(program.c_str(), line.data(), nullptr, nullptr, TRUE, flags,
                                 variables.data(), nullptr, &start.StartupInfo, &made),
            failure);
    ::DeleteProcThreadAttributeList(start.lpAttributeList);

    const auto pid = static_cast<int>(made.dwProcessId);
    // The name lasts for as long as the child has this handle.
    const handle event(::CreateEventW(nullptr, FALSE, FALSE, interrupt_name(pid).c_str()));
    HANDLE theirs = nullptr;
    ::DuplicateHandle(::GetCurrentProcess(), event.get(), made.hProcess, &theirs, 0, FALSE,
                      DUPLICATE_SAME_ACCESS);
    ::ResumeThread(handle(made.hThread).get());
    const std::scoped_lock lock(unreaped().mutex);
    unreaped().held[pid].reset(made.hProcess);
    std::erase_if(unreaped().jobs, [](const auto& entry) { return is_empty(entry.second); });
    if (!what.outlives_us) {
        unreaped().jobs.emplace(pid, std::move(group));
    }
    return pid;
}

void signal_group(int pid, int signal) {
    const std::scoped_lock lock(unreaped().mutex);
    const auto [first, end] = unreaped().jobs.equal_range(pid);
    if ((signal == SIGTERM || signal == sigkill) && unreaped().held.contains(pid) && first != end) {
        ::TerminateJobObject(std::prev(end)->second.get(), terminated);
    } else {
        signal_process(pid, signal);
    }
}

std::optional<int> peek_at_child(int pid) {
    const std::scoped_lock lock(unreaped().mutex);
    const auto found = unreaped().held.find(pid);
    return found != unreaped().held.end() ? exit_code_of_process(found->second.get())
                                          : std::nullopt;
}

bool await_child(int pid) {
    // Locks and waits are not interrupted here, so the caller gets a turn now and then.
    const handle process(::OpenProcess(SYNCHRONIZE, FALSE, static_cast<DWORD>(pid)));
    return ::WaitForSingleObject(process.get(), 50) != WAIT_TIMEOUT;
}

bool try_reap(int pid) {
    const std::scoped_lock lock(unreaped().mutex);
    auto& held = unreaped().held;
    if (held.contains(pid) && !exit_code_of_process(held[pid].get())) {
        return false;
    }
    held.erase(pid);
    return true;
}

void kill_and_reap(int pid) {
    std::unique_lock lock(unreaped().mutex);
    const auto child = unreaped().held.extract(pid);
    lock.unlock();
    if (child && ::TerminateProcess(child.mapped().get(), terminated)) {
        ::WaitForSingleObject(child.mapped().get(), INFINITE);
    }
}

} // namespace xspawn::os
