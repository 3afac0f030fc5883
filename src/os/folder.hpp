// A private (0700) temporary folder. It is locked for as long as its creator lives, which is how a
// later process tells an abandoned one from one in use.
#pragma once

#include "os/descriptor.hpp"

#include <filesystem>

namespace xspawn::os {

class private_folder {
public:
    explicit private_folder(const std::filesystem::path& parent);
    private_folder(const private_folder&) = delete;
    private_folder& operator=(const private_folder&) = delete;
    // Removes the folder, except in a fork of its creator.
    ~private_folder();

    const std::filesystem::path& path() const { return m_path; }
    // A process that holds a copy of this keeps the folder from counting as abandoned.
    int lock() const { return m_lock.get(); }
    // Another process is to remove it.
    void disown() { m_creator = 0; }

private:
    std::filesystem::path m_path;
    descriptor m_lock;
    int m_creator;
};

// Removes this user's private folders in `parent` whose creators have died on this host.
void remove_abandoned_folders(const std::filesystem::path& parent);
// For one that a cleaner may have removed.
void restore_private_folder(const std::filesystem::path& path);

std::filesystem::path temporary_root();
// Where files are kept in memory. It may be missing or tiny, and is empty on other systems than
// Linux.
std::filesystem::path shared_memory_root();

} // namespace xspawn::os
