#include "os/files.hpp"

#include "os/survey.hpp"
#include "os/windows/handles.hpp"

#include <sddl.h>

#include <algorithm>
#include <mutex>
#include <thread>

namespace xspawn::os {
namespace fs = std::filesystem;

namespace {

bool lock(HANDLE file, DWORD flags) {
    OVERLAPPED from_start{};
    return ::LockFileEx(file, flags, 0, 1, 0, &from_start);
}

} // namespace

descriptor lock_file(const fs::path& path) {
    auto file = descriptor_of(open_file(path, GENERIC_READ | GENERIC_WRITE, OPEN_ALWAYS),
                              "cannot write " + path.string());
    require(lock(handle_of(file.get()), LOCKFILE_EXCLUSIVE_LOCK), "cannot lock " + path.string());
    return file;
}

bool is_locked(const fs::path& path) {
    const handle file(open_file(path, GENERIC_READ, OPEN_EXISTING));
    return file.get() != INVALID_HANDLE_VALUE && !lock(file.get(), LOCKFILE_FAIL_IMMEDIATELY);
}

descriptor open_to_append(const fs::path& path) {
    return descriptor_of(open_file(path, FILE_APPEND_DATA | SYNCHRONIZE, OPEN_ALWAYS),
                         "cannot write " + path.string());
}

void replace_file(const fs::path& path, std::string_view data) {
    const fs::path draft = path.native() + L".draft";
    write_file(draft, data);
    // It fails while a reader, or a virus scanner, has the old one open.
    for (int tries = 0; !::MoveFileExW(draft.c_str(), path.c_str(), MOVEFILE_REPLACE_EXISTING);
         ++tries) {
        require(tries < 200, "cannot replace " + path.string());
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
}

std::string read_part(const fs::path& path, std::size_t offset, std::size_t most) {
    const handle file(open_file(path, GENERIC_READ, OPEN_EXISTING));
    LARGE_INTEGER size{};
    if (file.get() == INVALID_HANDLE_VALUE || !::GetFileSizeEx(file.get(), &size) ||
        !::SetFilePointerEx(file.get(), {.QuadPart = static_cast<LONGLONG>(offset)}, nullptr,
                            FILE_BEGIN)) {
        return {};
    }
    const auto whole = static_cast<std::size_t>(size.QuadPart);
    std::string part(std::min({most, whole - std::min(whole, offset), std::size_t{MAXDWORD}}),
                     '\0');
    DWORD count = 0;
    ::ReadFile(file.get(), part.data(), static_cast<DWORD>(part.size()), &count, nullptr);
    part.resize(count);
    return part;
}

void remove_when_free(const fs::path& path) {
    // Values are dropped until the very end.
    static auto* mutex = new std::mutex;
    static auto* waiting = new std::vector<fs::path>;
    const std::scoped_lock held(*mutex);
    if (!path.empty()) {
        waiting->push_back(path);
    }
    std::erase_if(*waiting, [](const fs::path& each) {
        return ::DeleteFileW(each.c_str()) || ::GetLastError() == ERROR_FILE_NOT_FOUND ||
               ::GetLastError() == ERROR_PATH_NOT_FOUND;
    });
}

// libstdc++'s remove_all may go on for ever here, at a file that is in use.
bool remove_folder(const fs::path& path) {
    std::vector<fs::path> found;
    std::error_code error;
    for (fs::directory_iterator at(path, error); !error && at != fs::directory_iterator();
         at.increment(error)) {
        found.push_back(at->path());
    }
    for (const auto& each : found) {
        const auto kind = ::GetFileAttributesW(each.c_str());
        if ((kind & FILE_ATTRIBUTE_DIRECTORY) == 0) {
            ::DeleteFileW(each.c_str());
        } else if ((kind & FILE_ATTRIBUTE_REPARSE_POINT) != 0) { // A link, which is not followed.
            ::RemoveDirectoryW(each.c_str());
        } else {
            remove_folder(each);
        }
    }
    return ::RemoveDirectoryW(path.c_str()) || ::GetLastError() == ERROR_FILE_NOT_FOUND;
}

bool make_private_folder(const fs::path& path) {
    SECURITY_ATTRIBUTES attributes{sizeof attributes};
    // For the system, the administrators and its owner.
    require(::ConvertStringSecurityDescriptorToSecurityDescriptorW(
                L"D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;OW)", SDDL_REVISION_1,
                &attributes.lpSecurityDescriptor, nullptr),
            "cannot make a private folder");
    const std::unique_ptr<void, decltype(&::LocalFree)> owned(attributes.lpSecurityDescriptor,
                                                              ::LocalFree);
    const bool is_made = ::CreateDirectoryW(path.c_str(), &attributes);
    const auto error = ::GetLastError();
    const auto what = "cannot make the folder " + path.string();
    ::SetLastError(error);
    require(is_made || error == ERROR_ALREADY_EXISTS, what);
    return is_made;
}

std::int64_t change_stamp(const fs::path& path) {
    WIN32_FILE_ATTRIBUTE_DATA facts{};
    if (!::GetFileAttributesExW(path.c_str(), GetFileExInfoStandard, &facts)) {
        return 0;
    }
    return (std::int64_t{facts.ftLastWriteTime.dwHighDateTime} << 32U) +
           facts.ftLastWriteTime.dwLowDateTime + facts.nFileSizeLow;
}

int terminal_width(int fd) {
    auto* console = handle_of(fd);
    CONSOLE_SCREEN_BUFFER_INFO screen{};
    DWORD mode = 0;
    const bool takes_colours = ::GetConsoleMode(console, &mode) &&
                               ::SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
    return takes_colours && ::GetConsoleScreenBufferInfo(console, &screen) ? screen.dwSize.X : 0;
}

} // namespace xspawn::os
