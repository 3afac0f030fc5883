// Moving memory into huge pages. A fork and its exit spend most of their time on page tables,
// and a huge page takes one entry where it would else take hundreds.
#pragma once

#include <filesystem>
#include <functional>

namespace xspawn::os {

// Merges only memory that is fully in use and not shared with a fork, so none is added. It asks
// `may_go_on` before each huge page. It does nothing before Linux 6.1, or on another system.
void merge_into_huge_pages(const std::function<bool()>& may_go_on);
// Does the same for a file in shared memory, which each process then maps with far fewer faults.
void merge_file_into_huge_pages(const std::filesystem::path& path,
                                const std::function<bool()>& may_go_on);

} // namespace xspawn::os
