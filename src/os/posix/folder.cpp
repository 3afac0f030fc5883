#include "os/folder.hpp"

#include "os/posix/parts.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

namespace xspawn::os {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t random_letters = 6;

// Tells our folders from others that happen to be named alike, and from those of other hosts, whose
// locks a shared file system need not show here.
const std::string& mark() {
    static const auto name = ".xspawn-session-" + host_identity();
    return name;
}

std::string name_prefix() {
    return "xspawn-" + std::to_string(::geteuid()) + "-";
}

descriptor open_folder(const fs::path& path) {
    return descriptor(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

} // namespace

private_folder::private_folder(const fs::path& parent) : m_creator(::getpid()) {
    std::string name = fs::absolute(parent) / (name_prefix() + std::string(random_letters, 'X'));
    checked(::mkdtemp(name.data()) != nullptr ? 0 : -1,
            "cannot make a folder in " + parent.string());
    m_path = name;
    m_lock = open_folder(m_path);
    // Marked only once locked, so that nobody takes a new folder for an abandoned one.
    if (::flock(m_lock.get(), LOCK_EX) == 0) {
        write_file(m_path / mark(), "");
    }
}

private_folder::~private_folder() {
    if (::getpid() == m_creator) {
        std::error_code ignored;
        fs::remove_all(m_path, ignored);
    }
}

void remove_abandoned_folders(const fs::path& parent) {
    const auto prefix = name_prefix();
    std::error_code error;
    for (fs::directory_iterator at(parent, error); !error && at != fs::directory_iterator();
         at.increment(error)) {
        const auto& path = at->path();
        if (!path.filename().string().starts_with(prefix)) {
            continue;
        }
        const auto folder = open_folder(path);
        struct stat status{};
        std::error_code ignored;
        if (folder && ::fstat(folder.get(), &status) == 0 && status.st_uid == ::geteuid() &&
            fs::exists(path / mark(), ignored) && ::flock(folder.get(), LOCK_EX | LOCK_NB) == 0) {
            fs::remove_all(path, ignored);
        }
    }
}

void restore_private_folder(const fs::path& path) {
    ::mkdir(path.c_str(), 0700);
    struct stat status{};
    checked(::lstat(path.c_str(), &status), "cannot make " + path.string() + " again");
    if (!S_ISDIR(status.st_mode) || status.st_uid != ::geteuid()) {
        throw std::runtime_error(path.string() + " was removed, and is now somebody else's");
    }
}

fs::path temporary_root() {
    std::error_code error;
    auto root = fs::temp_directory_path(error);
    return error ? "/tmp" : root;
}

} // namespace xspawn::os
