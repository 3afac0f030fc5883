#include "os/mapping.hpp"

#include "os/descriptor.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <memory>

namespace xspawn::os {
namespace {

descriptor open_to_read(const std::string& path) {
    return descriptor(checked(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "cannot open " + path));
}

// Suggests an address for a mapping at which the system can use huge pages, or else null.
void* aligned_place(std::size_t size) {
    constexpr std::size_t huge_page = std::size_t{2} << 20U;
    std::size_t room = size + huge_page;
    void* free = size < huge_page ? MAP_FAILED
                                  : ::mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (free == MAP_FAILED) {
        return nullptr;
    }
    ::munmap(free, room);
    return std::align(huge_page, size, free, room);
}

} // namespace

mapping::mapping(int fd, sharing mode) {
    struct stat status{};
    checked(::fstat(fd, &status), "cannot map a file");
    const auto size = static_cast<std::size_t>(status.st_size);
    const int flags = mode == sharing::shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE;
    void* start = ::mmap(aligned_place(size), size, PROT_READ | PROT_WRITE, flags, fd, 0);
    checked(start == MAP_FAILED ? -1 : 0, "cannot map a file");
    m_bytes = {static_cast<char*>(start), size};
}

mapping::mapping(const std::filesystem::path& path)
    : mapping(open_to_read(path).get(), sharing::copy_on_write) {}

mapping::~mapping() {
    if (!m_bytes.empty()) {
        ::munmap(m_bytes.data(), m_bytes.size());
    }
}

bool is_mapped(std::uintptr_t address) {
    const std::uintptr_t page = address - (address % ::sysconf(_SC_PAGESIZE));
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the system only looks the address up.
    return ::msync(reinterpret_cast<void*>(page), 1, MS_ASYNC) == 0;
}

} // namespace xspawn::os
