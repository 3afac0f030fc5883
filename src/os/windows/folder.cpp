#include "os/folder.hpp"

#include "os/files.hpp"
#include "os/process.hpp"
#include "os/windows/handles.hpp"

namespace xspawn::os {
namespace fs = std::filesystem;

namespace {

constexpr const char* lock_name = ".lock";
constexpr const char* mark = ".xspawn-session";

} // namespace

private_folder::private_folder(const fs::path& parent)
    : m_path(fs::absolute(parent) / unique_name()), m_creator(own_pid()) {
    require(make_private_folder(m_path), "cannot make a folder in " + parent.string());
    // Marked only once locked, so that nobody takes a new folder for an abandoned one.
    m_lock = lock_file(m_path / lock_name);
    write_file(m_path / mark, "");
}

private_folder::~private_folder() {
    m_lock.close();
    remove_folder(m_path);
}

void remove_abandoned_folders(const fs::path& parent) {
    std::error_code error;
    for (fs::directory_iterator at(parent, error); !error && at != fs::directory_iterator();
         at.increment(error)) {
        const auto& path = at->path();
        if (std::error_code ignored; path.filename().native().starts_with(L"xspawn-") &&
                                     fs::exists(path / mark, ignored) &&
                                     !is_locked(path / lock_name)) {
            remove_folder(path);
        }
    }
}

void restore_private_folder(const fs::path& path) {
    make_private_folder(path);
}

fs::path temporary_root() {
    return fs::temp_directory_path();
}

} // namespace xspawn::os
