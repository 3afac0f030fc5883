#include "os/write_watch.hpp"

#include "os/descriptor.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>

namespace xspawn::os {
namespace {

// From Linux's userfaultfd.h and fs.h, which the oldest headers that we build with lack.
// The requests' arguments are structs of 64-bit fields.
template <std::size_t Count>
using fields = std::array<std::uint64_t, Count>;
constexpr auto handshake = _IOWR(0xAA, 0x3F, fields<3>);
constexpr auto register_range = _IOWR(0xAA, 0x00, fields<4>);
constexpr auto unregister_range = _IOR(0xAA, 0x01, fields<2>);
constexpr auto protect_range = _IOWR(0xAA, 0x06, fields<3>);
constexpr auto scan_pages = _IOWR('f', 16, fields<12>);
constexpr int user_mode_only = 1;
constexpr std::uint64_t api = 0xAA;
// The system resolves each fault by itself, also on pages that have not been used yet.
constexpr std::uint64_t features = (1U << 15) | (1U << 13);
constexpr std::uint64_t for_writes = 2;
constexpr std::uint64_t protect = 1;
constexpr std::uint64_t fail_unless_watched = 2;
constexpr std::uint64_t page_is_written = 2;

struct tracker {
    int pid = 0;
    int fd = -1;
    // A second watch over the same pages would wipe out what the first has seen.
    std::map<std::uint64_t, std::uint64_t> ranges;
};

tracker& own_tracker() {
    static tracker own;
    if (own.pid != ::getpid()) {
        own = {::getpid(),
               static_cast<int>(::syscall(SYS_userfaultfd, O_CLOEXEC | user_mode_only))};
        if (fields<3> request{api, features}; ::ioctl(own.fd, handshake, request.data()) != 0) {
            descriptor(std::exchange(own.fd, -1)).close();
        }
    }
    return own;
}

} // namespace

write_watch::write_watch(std::string_view memory) : m_memory(memory) {
    const auto page = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
    const auto address = reinterpret_cast<std::uint64_t>(memory.data());
    m_start = (address + page - 1) / page * page;
    m_end = (address + memory.size()) / page * page;
    auto& own = own_tracker();
    const auto overlaps = [&](const auto& other) {
        return other.first < m_end && m_start < other.second;
    };
    if (m_start >= m_end || std::ranges::any_of(own.ranges, overlaps)) {
        return;
    }
    fields<4> registration{m_start, m_end - m_start, for_writes};
    fields<3> protection{m_start, m_end - m_start, protect};
    if (::ioctl(own.fd, register_range, registration.data()) == 0 &&
        ::ioctl(own.fd, protect_range, protection.data()) == 0) {
        own.ranges[m_start] = m_end;
        m_watcher = own.pid;
        m_edges = edges();
    }
}

write_watch::~write_watch() {
    if (m_watcher == ::getpid()) {
        fields<2> range{m_start, m_end - m_start};
        ::ioctl(own_tracker().fd, unregister_range, range.data());
        own_tracker().ranges.erase(m_start);
    }
}

std::string write_watch::edges() const {
    const auto address = reinterpret_cast<std::uint64_t>(m_memory.data());
    return std::string(m_memory.substr(0, m_start - address))
        .append(m_memory.substr(m_end - address));
}

bool write_watch::vouches_for(std::string_view memory) const {
    const bool is_same = memory.data() == m_memory.data() && memory.size() == m_memory.size();
    if (!is_same || m_watcher != ::getpid() || edges() != m_edges) {
        return false;
    }
    const descriptor pages(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
    fields<3> found{};
    const auto into = reinterpret_cast<std::uint64_t>(found.data());
    // Size, flags, range, where it stopped, room for results, most pages, and four masks.
    fields<12> scan{sizeof scan, fail_unless_watched, m_start, m_end,          0, into, 1, 1,
                    0,           page_is_written,     0,       page_is_written};
    return ::ioctl(pages.get(), scan_pages, scan.data()) == 0 && scan[4] == m_end;
}

} // namespace xspawn::os
