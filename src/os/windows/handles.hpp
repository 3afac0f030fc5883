// What the files for Windows share: handles, their descriptors, text, and overlapped calls.
#pragma once

#include "os/packet.hpp"

#include <memory>

#define NOMINMAX 1
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#undef near
#undef far

namespace xspawn::os {

struct handle_closer {
    void operator()(HANDLE owned) const {
        if (owned != INVALID_HANDLE_VALUE) {
            ::CloseHandle(owned);
        }
    }
};
using handle = std::unique_ptr<void, handle_closer>;

// Throws the last error with `what`, unless `has_worked`.
void require(bool has_worked, const std::string& what);
// It stays the descriptor's. Invalid if that is not open.
HANDLE handle_of(int fd);
// Takes it over. Throws the last error if it is invalid.
descriptor descriptor_of(HANDLE owned, const std::string& what);

std::wstring wide(std::string_view text);
std::string narrow(std::wstring_view text);
// For a pipe, file or folder. No two are alike.
std::wstring unique_name();

// Others may remove or replace the file while it is open. Invalid if that fails.
HANDLE open_file(const std::filesystem::path& path, DWORD access, DWORD creation, DWORD flags = 0);
// The near end is the server's, and overlapped.
socket_ends make_named_pipe(DWORD access, DWORD type, DWORD far_access, DWORD far_flags);

// Set when the main thread has been interrupted. Null in other threads.
HANDLE interrupt_event();

// One read or write on an overlapped pipe.
class overlapped_call {
public:
    explicit overlapped_call(HANDLE pipe);

    OVERLAPPED* get() { return &m_state; }
    // Given what ReadFile or WriteFile returned. A call that is given up has moved nothing.
    transfer finish(BOOL result, DWORD milliseconds = INFINITE);
    std::size_t count() const { return m_count; }

private:
    HANDLE m_pipe;
    handle m_event;
    OVERLAPPED m_state{};
    DWORD m_count = 0;
};

// As on other systems, minus the signal for a process that xspawn or multiprocessing has ended.
std::optional<int> exit_code_of_process(HANDLE process);
// What multiprocessing ends a process with, and shows as SIGTERM.
constexpr DWORD terminated = 0x10000;
// Of the event that spawn makes for a child.
std::wstring interrupt_name(int pid);

} // namespace xspawn::os
