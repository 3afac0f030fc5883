// The answers of a system that is not Linux, each of which leads to a slower route.

#include "os/files.hpp"
#include "os/folder.hpp"
#include "os/mapping.hpp"
#include "os/process.hpp"
#include "os/survey.hpp"
#include "os/write_watch.hpp"

#include <system_error>

namespace xspawn::os {

bool can_adopt() {
    return false;
}

int fork_child() {
    throw std::system_error(std::make_error_code(std::errc::not_supported), "cannot fork");
}

int fork_orphan(int /*gate*/) {
    return fork_child();
}

adoption::adoption() = default;

adoption::~adoption() {
    static_cast<void>(m_is_counted);
}

bool is_heap_block(std::uintptr_t /*address*/) {
    return false;
}

std::vector<int> own_threads() {
    return {};
}

void name_thread(int /*thread*/, const std::string& /*name*/) {}

std::vector<std::string> open_files() {
    return {};
}

descriptor open_exit_signal(int /*pid*/) {
    return {};
}

std::optional<std::size_t> bytes_unread(int /*fd*/) {
    return std::nullopt;
}

std::optional<std::pair<long, long>> thread_switches() {
    return std::nullopt;
}

memory_kills count_memory_kills() {
    return {};
}

void remove_remains_of(int /*pid*/) {}

std::filesystem::path shared_memory_root() {
    return {};
}

write_watch::write_watch(std::string_view memory) : m_memory(memory), m_start(0), m_end(0) {}
write_watch::~write_watch() = default;

bool write_watch::vouches_for(std::string_view /*memory*/) const {
    return false;
}

} // namespace xspawn::os
