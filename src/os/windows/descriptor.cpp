#include "os/descriptor.hpp"

#include "os/files.hpp"
#include "os/folder.hpp"
#include "os/windows/handles.hpp"

#include <io.h>

#include <algorithm>
#include <cstdio>
#include <thread>

namespace xspawn::os {
namespace {

// Nothing if the other end has gone.
std::optional<DWORD> peek(HANDLE pipe) {
    DWORD count = 0;
    return ::PeekNamedPipe(pipe, nullptr, 0, nullptr, &count, nullptr) ? std::optional(count)
                                                                       : std::nullopt;
}

std::vector<int> readable_among(std::span<const int> fds) {
    std::vector<int> ready;
    std::ranges::copy_if(fds, std::back_inserter(ready),
                         [](int fd) { return fd >= 0 && peek(handle_of(fd)) != 0U; });
    return ready;
}

// A read of no bytes ends when there are some, and takes none. One event serves any number.
void await_any(std::span<const int> fds, DWORD milliseconds) {
    const handle event(::CreateEventW(nullptr, TRUE, FALSE, nullptr));
    require(event != nullptr, "cannot make an event");
    std::vector<std::pair<HANDLE, OVERLAPPED>> reads;
    reads.reserve(fds.size());
    bool must_wait = true;
    for (const int fd : fds) {
        if (fd >= 0 && must_wait) {
            auto& [pipe, state] =
                reads.emplace_back(handle_of(fd), OVERLAPPED{.hEvent = event.get()});
            must_wait = !::ReadFile(pipe, &state, 0, nullptr, &state) &&
                        ::GetLastError() == ERROR_IO_PENDING;
            reads.resize(reads.size() - (must_wait ? 0 : 1));
        }
    }
    const auto is_over = [](auto& read) {
        return *static_cast<volatile ULONG_PTR*>(&read.second.Internal) != STATUS_PENDING;
    };
    // Each read has reset the event, which an earlier one may have set.
    if (must_wait && std::ranges::none_of(reads, is_over)) {
        ::WaitForSingleObject(event.get(), milliseconds);
    }
    for (auto& [pipe, state] : reads) {
        ::CancelIoEx(pipe, &state);
    }
    while (!std::ranges::all_of(reads, is_over)) {
        std::this_thread::yield();
    }
}

} // namespace

void descriptor::close() {
    if (const int fd = release(); fd >= 0 && handle_of(fd) != INVALID_HANDLE_VALUE) {
        ::_close(fd);
    }
}

pipe_ends make_pipe() {
    // Programs expect a stdout that is not overlapped.
    auto ends = make_named_pipe(PIPE_ACCESS_INBOUND, PIPE_TYPE_BYTE,
                                GENERIC_WRITE | FILE_READ_ATTRIBUTES, 0);
    return {std::move(ends.near), std::move(ends.far)};
}

descriptor duplicate(int fd) {
    HANDLE copy = nullptr;
    ::DuplicateHandle(::GetCurrentProcess(), handle_of(fd), ::GetCurrentProcess(), &copy, 0, FALSE,
                      DUPLICATE_SAME_ACCESS);
    return descriptor_of(copy, "cannot copy a descriptor");
}

descriptor open_null() {
    return descriptor_of(open_file(L"NUL", GENERIC_READ | GENERIC_WRITE, OPEN_EXISTING),
                         "cannot open NUL");
}

descriptor make_memory_file(std::size_t size) {
    auto file =
        descriptor_of(open_file(temporary_root() / unique_name(), GENERIC_READ | GENERIC_WRITE,
                                CREATE_NEW, FILE_ATTRIBUTE_TEMPORARY | FILE_FLAG_DELETE_ON_CLOSE),
                      "cannot make a temporary file");
    FILE_END_OF_FILE_INFO end{{.QuadPart = static_cast<LONGLONG>(size)}};
    require(size == 0 || ::SetFileInformationByHandle(handle_of(file.get()), FileEndOfFileInfo,
                                                      &end, sizeof end),
            "cannot size a temporary file");
    return file;
}

void redirect(int fd, int target) {
    checked(::_dup2(fd, target), "cannot redirect a stream");
    ::SetStdHandle(STD_INPUT_HANDLE - static_cast<DWORD>(target), handle_of(target));
}

std::uint64_t identity_of(int fd) {
    struct {
        FILE_NAME_INFO info;
        wchar_t rest[MAX_PATH];
    } name{};
    ::GetFileInformationByHandleEx(handle_of(fd), FileNameInfo, &name, sizeof name - 2);
    return std::hash<std::wstring_view>()(name.info.FileName);
}

std::size_t bytes_waiting(int fd) {
    return peek(handle_of(fd)).value_or(0);
}

void buffer_c_lines() {
    std::setvbuf(stdout, nullptr, _IONBF, 0); // There is no buffering by lines.
}

void write_all(int fd, std::string_view data) {
    auto* file = handle_of(fd);
    DWORD count = 0;
    // A console would take bytes to be in its own code page.
    if (::_isatty(file != INVALID_HANDLE_VALUE ? fd : 0) != 0 && ::GetConsoleMode(file, &count)) {
        const auto text = wide(data);
        require(
            ::WriteConsoleW(file, text.data(), static_cast<DWORD>(text.size()), &count, nullptr),
            "cannot write");
        return;
    }
    constexpr std::size_t most_at_once = std::size_t{16} << 20U;
    for (; !data.empty(); data.remove_prefix(count)) {
        const auto size = static_cast<DWORD>(std::min(data.size(), most_at_once));
        require(::WriteFile(file, data.data(), size, &count, nullptr), "cannot write");
    }
}

bool read_available(int fd, std::string& into) {
    auto* pipe = handle_of(fd);
    const auto waiting = peek(pipe);
    if (waiting.value_or(0) == 0) {
        return waiting.has_value();
    }
    const auto start = into.size();
    into.resize(start + *waiting);
    overlapped_call call(pipe);
    const auto result = call.finish(::ReadFile(pipe, &into[start], *waiting, nullptr, call.get()));
    into.resize(start + call.count());
    return result != transfer::closed;
}

std::string read_file(const std::filesystem::path& path) {
    return read_part(path, 0, std::string::npos);
}

void write_file(const std::filesystem::path& path, std::string_view data) {
    const auto what = "cannot write " + path.string();
    const auto file = descriptor_of(open_file(path, GENERIC_WRITE, CREATE_ALWAYS), what);
    try {
        write_all(file.get(), data);
    } catch (const std::system_error& error) {
        ::DeleteFileW(path.c_str());
        throw std::system_error(error.code(), what);
    }
}

std::vector<int> wait_readable(std::span<const int> fds, std::chrono::milliseconds timeout) {
    auto ready = readable_among(fds);
    if (!ready.empty() || timeout.count() == 0) {
        return ready;
    }
    await_any(fds, timeout == forever ? INFINITE : static_cast<DWORD>(timeout.count()));
    return readable_among(fds);
}

bool wait_readable(int fd, std::chrono::milliseconds timeout) {
    return !wait_readable(std::span(&fd, 1), timeout).empty();
}

} // namespace xspawn::os
