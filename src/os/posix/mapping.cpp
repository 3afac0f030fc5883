#include "os/mapping.hpp"

#include "os/descriptor.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

namespace xspawn::os {
namespace {

descriptor open_to_read(const std::string& path) {
    return descriptor(checked(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "cannot open " + path));
}

} // namespace

mapping::mapping(int fd, sharing mode) {
    struct stat status{};
    checked(::fstat(fd, &status), "cannot map a file");
    const auto size = static_cast<std::size_t>(status.st_size);
    const int flags = mode == sharing::shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE;
    void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0);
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

} // namespace xspawn::os
