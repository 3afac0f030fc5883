// Files that several processes share: locks, logs, and files that are replaced whole.
#pragma once

#include "os/descriptor.hpp"

#include <filesystem>

namespace xspawn::os {

// The lock lasts as long as this descriptor; with jobs, as any copy of it in any process.
descriptor lock_file(const std::filesystem::path& path);
bool is_locked(const std::filesystem::path& path);
descriptor open_to_append(const std::filesystem::path& path);
// Readers see the old content or the new. The file is private (0600).
void replace_file(const std::filesystem::path& path, std::string_view data);
// Up to `most` bytes from `offset` on; nothing if the file cannot be read.
std::string read_part(const std::filesystem::path& path, std::size_t offset, std::size_t most);
// Windows keeps a file for as long as any process maps it. Each call tries those again.
void remove_when_free(const std::filesystem::path& path = {});
// With all that is in it. False if something has had to stay.
bool remove_folder(const std::filesystem::path& path);
// False if the name is taken. Only its owner can enter it.
bool make_private_folder(const std::filesystem::path& path);

// For a process that has ended without the C library's exit handlers: removes the small file that
// LLVM's OpenMP keeps in shared memory for each process.
void remove_remains_of(int pid);

// 0 if it is not a terminal.
int terminal_width(int fd);

} // namespace xspawn::os
