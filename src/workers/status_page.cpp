#include "workers/status_page.hpp"

#include <algorithm>

namespace xspawn::workers {

os::descriptor status_page::make_file() {
    auto file = os::make_memory_file(sizeof(page));
    const status_page made(file.get());
    made.held() = {};
    made.m_page->made_at = std::chrono::steady_clock::now().time_since_epoch().count();
    return file;
}

status_page::status_page(int file)
    : m_memory(file, os::mapping::sharing::shared),
      m_page(reinterpret_cast<page*>(m_memory.bytes().data())) {}

void status_page::set(activity state, cell_id cell) {
    using diagnose::phase;
    constexpr std::array phases{phase::starting, phase::idle, phase::working, phase::idle};
    // A pool that is closed in a later cell has done nothing there.
    if (state != activity::leaving || m_page->state != activity::idle) {
        m_page->past.mark(phases.at(static_cast<std::size_t>(state)), cell);
    }
    m_page->cell = cell;
    m_page->state = state;
    if (state == activity::idle) {
        m_page->was_ready = true;
    }
}

void status_page::cancel(cell_id cell) {
    m_page->cancelled.at(m_page->cancellations++ % cancellations_kept) = cell;
}

bool status_page::is_cancelled(cell_id cell) const {
    return cell != 0 &&
           std::ranges::any_of(m_page->cancelled, [&](const auto& each) { return each == cell; });
}

} // namespace xspawn::workers
