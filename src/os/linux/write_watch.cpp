#include "os/write_watch.hpp"

#include "os/descriptor.hpp"
#include "os/forking.hpp"
#include "os/survey.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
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

bool has_line(const char* path, bool (*is_wanted)(const std::string&)) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
        if (is_wanted(line)) {
            return true;
        }
    }
    return false;
}

// The kernel or a device writes to a pinned page without a fault. To pin one later takes a fault,
// so only the pins that exist when a watch begins matter. RDMA counts its pins in VmPin. Drivers,
// io_uring and asynchronous reads need not, so any of those may hold one.
bool may_have_pinned_pages() {
    const auto counts_pins = [](const std::string& line) {
        return line.starts_with("VmPin:") && line.find_first_of("123456789") != line.npos;
    };
    const auto is_ring = [](const std::string& line) {
        return line.find("[aio]") != line.npos || line.find("[io_uring]") != line.npos;
    };
    const auto is_device = [](const open_descriptor& each) {
        return each.sort == open_descriptor::kind::device;
    };
    const auto is_uring = [](int fd) {
        return file_behind(::getpid(), fd).ends_with("[io_uring]");
    };
    return std::ranges::any_of(own_descriptors(), is_uring) ||
           has_line("/proc/self/status", counts_pins) || has_line("/proc/self/maps", is_ring) ||
           std::ranges::any_of(survey_descriptors(), is_device);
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
    if (own.fd < 0 || m_start >= m_end || std::ranges::any_of(own.ranges, overlaps) ||
        may_have_pinned_pages()) {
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
