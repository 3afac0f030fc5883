#include "jobs/tray.hpp"

#include "os/descriptor.hpp"

#include <algorithm>
#include <stdexcept>

namespace xspawn::jobs {
namespace {

constexpr std::size_t file_size = std::size_t{256} << 10U;

} // namespace

void tray::make_file(const std::filesystem::path& path) {
    std::string content(item_log_header);
    content.resize(file_size);
    os::write_file(path, content);
}

tray::tray(int file) : m_memory(file, os::mapping::sharing::shared) {
    const auto whole = m_memory.bytes();
    if (whole.size() != file_size) {
        throw std::runtime_error("a map's tray has been cut short");
    }
    m_space = whole.first(file_size - sizeof(counters)).subspan(item_log_header.size());
    m_counters = reinterpret_cast<counters*>(whole.last(sizeof(counters)).data());
}

void tray::clear() {
    m_counters->used = 0;
    m_counters->begun = 0;
}

std::int64_t tray::close() {
    return m_counters->begun.fetch_or(closed_bit) & ~closed_bit;
}

std::int64_t tray::begun() const {
    return m_counters->begun & ~closed_bit;
}

std::string_view tray::records(std::size_t offset) const {
    const std::size_t used = m_counters->used;
    return std::string_view(m_space.data(), std::min(used, m_space.size())).substr(offset);
}

bool tray::begin_item() {
    auto before = m_counters->begun.load(std::memory_order_relaxed);
    return (before & closed_bit) == 0 &&
           m_counters->begun.compare_exchange_strong(before, before + 1);
}

bool tray::add(const item_record& record) {
    const auto used = m_counters->used.load(std::memory_order_relaxed);
    if (record.size() > m_space.size() - used) {
        return false;
    }
    write_record(&m_space[used], record);
    m_counters->used.store(used + record.size(), std::memory_order_release);
    return true;
}

} // namespace xspawn::jobs
