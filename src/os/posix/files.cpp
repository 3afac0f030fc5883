#include "os/files.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace xspawn::os {
namespace {

descriptor create(const std::filesystem::path& path, int flags) {
    return descriptor(checked(::open(path.c_str(), flags | O_CREAT | O_CLOEXEC, 0600),
                              "cannot write " + path.string()));
}

} // namespace

descriptor lock_file(const std::filesystem::path& path) {
    auto file = create(path, O_RDWR);
    while (::flock(file.get(), LOCK_EX) != 0) {
        checked(errno == EINTR ? 0 : -1, "cannot lock " + path.string());
    }
    return file;
}

bool is_locked(const std::filesystem::path& path) {
    const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    return file && ::flock(file.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

descriptor open_to_append(const std::filesystem::path& path) {
    return create(path, O_WRONLY | O_APPEND);
}

void replace_file(const std::filesystem::path& path, std::string_view data) {
    const auto draft = path.string() + ".draft";
    write_all(create(draft, O_WRONLY | O_TRUNC).get(), data);
    std::filesystem::rename(draft, path);
}

std::string read_part(const std::filesystem::path& path, std::size_t offset, std::size_t most) {
    const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    struct stat status{};
    if (!file || ::fstat(file.get(), &status) != 0) {
        return {};
    }
    const auto size = static_cast<std::size_t>(status.st_size);
    std::string part(std::min(most, size - std::min(size, offset)), '\0');
    const auto count = ::pread(file.get(), part.data(), part.size(), static_cast<off_t>(offset));
    part.resize(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    return part;
}

void remove_when_free(const std::filesystem::path& path) {
    if (!path.empty()) {
        ::unlink(path.c_str());
    }
}

bool remove_folder(const std::filesystem::path& path) {
    std::error_code error;
    std::filesystem::remove_all(path, error);
    return !error;
}

bool make_private_folder(const std::filesystem::path& path) {
    const int result = ::mkdir(path.c_str(), 0700);
    if (result != 0 && errno == EEXIST) {
        return false;
    }
    checked(result, "cannot make the folder " + path.string());
    return true;
}

int terminal_width(int fd) {
    constexpr int usual = 80;
    winsize size{};
    if (::ioctl(fd, TIOCGWINSZ, &size) != 0) {
        return 0;
    }
    return size.ws_col > 0 ? size.ws_col : usual;
}

} // namespace xspawn::os
