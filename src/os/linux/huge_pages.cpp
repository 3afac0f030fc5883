#include "os/huge_pages.hpp"

#include "os/linux/page_map.hpp"
#include "os/linux/proc.hpp"
#include "os/mapping.hpp"

#include <sys/mman.h>

#include <algorithm>

namespace xspawn::os {
namespace {

constexpr int collapse = 25; // MADV_COLLAPSE, which older headers lack.
// Merging copies the memory, which beyond this much would keep a processor busy for too long.
constexpr std::size_t most_bytes = std::size_t{4} << 30U;

struct region {
    std::uintptr_t start = 0;
    std::uintptr_t end = 0;
};

// The heap and the other private mappings without a file.
std::vector<region> anonymous_regions() {
    std::vector<region> found;
    std::istringstream lines(read_file("/proc/self/maps"));
    for (std::string line; std::getline(lines, line);) {
        std::istringstream words(line);
        region each;
        char dash = 0;
        std::string flags;
        std::string skipped;
        std::string name;
        words >> std::hex >> each.start >> dash >> each.end >> flags;
        words >> skipped >> skipped >> skipped >> name;
        if (flags == "rw-p" && (name.empty() || name == "[heap]")) {
            found.push_back(each);
        }
    }
    return found;
}

// Python's allocator leaves a few pages of each arena untouched.
bool is_worth_merging(const std::vector<page_map::entry>& pages) {
    const auto own = std::ranges::count_if(pages, &page_map::entry::is_exclusive);
    return own > 0 && own >= std::ssize(pages) * 31 / 32;
}

// The system would grant a request even where its administrator has ruled huge pages out.
bool are_ruled_out() {
    const auto setting = read_file("/sys/kernel/mm/transparent_hugepage/enabled");
    return setting.find("[never]") != std::string::npos;
}

// A huge page is as much memory as one page of the page table describes.
std::size_t pages_in_huge_page() {
    return page_map::page_size() / sizeof(std::uint64_t);
}

} // namespace

void merge_into_huge_pages(const std::function<bool()>& may_go_on) {
    if (are_ruled_out()) {
        return;
    }
    const page_map map;
    std::size_t merged = 0;
    const std::size_t count = pages_in_huge_page();
    const std::size_t size = count * page_map::page_size();
    for (const auto& [start, end] : anonymous_regions()) {
        for (auto at = (start + size - 1) / size * size; at + size <= end; at += size) {
            if (merged >= most_bytes || !may_go_on()) {
                return;
            }
            if (is_worth_merging(map.read(at, count))) {
                // NOLINTNEXTLINE(performance-no-int-to-ptr): the system has listed this address.
                ::madvise(reinterpret_cast<void*>(at), size, collapse);
                merged += size;
            }
        }
    }
}

void merge_file_into_huge_pages(const std::filesystem::path& path,
                                const std::function<bool()>& may_go_on) {
    if (are_ruled_out()) {
        return;
    }
    try {
        const mapping file(path);
        const auto bytes = file.bytes();
        ::madvise(bytes.data(), bytes.size(), MADV_DONTFORK);
        const std::size_t size = pages_in_huge_page() * page_map::page_size();
        for (std::size_t at = 0; at + size <= std::min(bytes.size(), most_bytes); at += size) {
            // A file on a disk is refused, and so is any file when memory is too fragmented.
            if (!may_go_on() || ::madvise(&bytes[at], size, collapse) != 0) {
                return;
            }
        }
    } catch (const std::system_error&) { // NOLINT: the notebook has dropped the value since.
    }
}

} // namespace xspawn::os
