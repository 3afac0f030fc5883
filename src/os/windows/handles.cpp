#include "os/windows/handles.hpp"

#include <fcntl.h>
#include <io.h>

#include <array>
#include <cstdlib>
#include <random>
#include <system_error>
#include <tuple>

// The C runtime has it, and mingw's headers do not.
extern "C" __declspec(dllimport)
_invalid_parameter_handler _set_thread_local_invalid_parameter_handler(_invalid_parameter_handler);

namespace xspawn::os {

void require(bool has_worked, const std::string& what) {
    if (!has_worked) {
        // The system's own text is in the user's language, and advice.cpp looks for the number.
        const auto code = static_cast<int>(::GetLastError());
        const auto* number = code == ERROR_COMMITMENT_LIMIT ? " [WinError 1455]" : "";
        throw std::system_error(code, std::system_category(), what + number);
    }
}

HANDLE handle_of(int fd) {
    // By default, the C runtime ends the process when it is asked about a closed descriptor.
    const auto before = ::_set_thread_local_invalid_parameter_handler(
        [](const wchar_t*, const wchar_t*, const wchar_t*, unsigned, std::uintptr_t) {});
    auto* found = reinterpret_cast<HANDLE>(::_get_osfhandle(fd));
    ::_set_thread_local_invalid_parameter_handler(before);
    return found;
}

descriptor descriptor_of(HANDLE owned, const std::string& what) {
    require(owned != nullptr && owned != INVALID_HANDLE_VALUE, what);
    handle held(owned);
    descriptor made(checked(
        ::_open_osfhandle(reinterpret_cast<std::intptr_t>(owned), _O_BINARY | _O_NOINHERIT), what));
    std::ignore = held.release();
    return made;
}

std::wstring wide(std::string_view text) {
    std::wstring result(text.size(), L'\0');
    const int size = static_cast<int>(text.size());
    result.resize(::MultiByteToWideChar(CP_UTF8, 0, text.data(), size, result.data(), size));
    return result;
}

std::string narrow(std::wstring_view text) {
    std::string result(3 * text.size(), '\0');
    const int size = static_cast<int>(text.size());
    result.resize(::WideCharToMultiByte(CP_UTF8, 0, text.data(), size, result.data(), 3 * size,
                                        nullptr, nullptr));
    return result;
}

std::wstring unique_name() {
    std::random_device source;
    return L"xspawn-" + std::to_wstring(source()) + L"-" + std::to_wstring(source());
}

HANDLE open_file(const std::filesystem::path& path, DWORD access, DWORD creation, DWORD flags) {
    return ::CreateFileW(path.c_str(), access,
                         FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr, creation,
                         flags, nullptr);
}

socket_ends make_named_pipe(DWORD access, DWORD type, DWORD far_access, DWORD far_flags) {
    constexpr DWORD room = 256 * 1024;
    const auto name = L"\\\\.\\pipe\\" + unique_name();
    // It has one instance, which is taken at once, so the name lets no stranger in.
    auto near = descriptor_of(
        ::CreateNamedPipeW(name.c_str(),
                           access | FILE_FLAG_OVERLAPPED | FILE_FLAG_FIRST_PIPE_INSTANCE,
                           type | PIPE_REJECT_REMOTE_CLIENTS, 1, room, room, 0, nullptr),
        "cannot make a pipe");
    return {std::move(near), descriptor_of(::CreateFileW(name.c_str(), far_access, 0, nullptr,
                                                         OPEN_EXISTING, far_flags, nullptr),
                                           "cannot open a pipe")};
}

overlapped_call::overlapped_call(HANDLE pipe)
    : m_pipe(pipe), m_event(::CreateEventW(nullptr, TRUE, FALSE, nullptr)) {
    require(m_event != nullptr, "cannot make an event");
    m_state.hEvent = m_event.get();
}

transfer overlapped_call::finish(BOOL result, DWORD milliseconds) {
    if (!result && ::GetLastError() != ERROR_IO_PENDING) {
        return transfer::closed;
    }
    const std::array events{m_event.get(), interrupt_event()};
    if (!result && ::WaitForMultipleObjects(events[1] != nullptr ? 2 : 1, events.data(), FALSE,
                                            milliseconds) != WAIT_OBJECT_0) {
        ::CancelIoEx(m_pipe, &m_state);
    }
    if (::GetOverlappedResult(m_pipe, &m_state, &m_count, TRUE)) {
        return transfer::done;
    }
    return ::GetLastError() == ERROR_OPERATION_ABORTED ? transfer::interrupted : transfer::closed;
}

} // namespace xspawn::os
