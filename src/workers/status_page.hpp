// A worker's status page: a page of memory that the worker, its owner and the relay share. It says
// what the worker is doing at no cost to it, and still says so after its death.
#pragma once

#include "os/descriptor.hpp"
#include "os/mapping.hpp"
#include "workers/history.hpp"

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

namespace xspawn::workers {

// One run of one cell. After an interrupt, the rest of the cell counts as a new one.
using cell_id = std::int64_t;

enum class activity : int { starting, idle, working, leaving };

// Heads the packets that carry a pool's task and its result: which task of which call it is.
struct task_header {
    std::int64_t call = -1;
    std::int64_t index = 0;
    cell_id cell = 0;
};

class status_page {
public:
    static os::descriptor make_file();
    explicit status_page(int file);

    // Written by the worker, and before it exists by its owner.
    void set(activity state, cell_id cell);
    activity state() const { return m_page->state; }
    cell_id cell() const { return m_page->cell; }
    // Whether it ever got as far as waiting for a task.
    bool was_ready() const { return m_page->was_ready; }
    // The task that it holds, if the call is not negative.
    task_header& held() const { return m_page->held; }
    // How many items of that task have ended, if it is a chunk of a map.
    std::atomic<std::int64_t>& position() const { return m_page->position; }
    // Noted just before its end, for where the system does not show it.
    std::optional<int>& exit_code() const { return m_page->exit_code; }
    // By the steady clock.
    std::int64_t made_at() const { return m_page->made_at; }
    history& past() const { return m_page->past; }

    // Written by the relay. The latest few are remembered.
    void cancel(cell_id cell);
    bool is_cancelled(cell_id cell) const;

    // xspawn.stopping(). The rank counts each question, and then reads from which one on the
    // answer is yes: 0 for none, or `hold` while that is being decided.
    static constexpr std::int64_t hold = -1;
    std::atomic<std::int64_t>& questions() const { return m_page->questions; }
    std::atomic<std::int64_t>& stop_at() const { return m_page->stop_at; }

    static constexpr std::size_t cancellations_kept = 16;

private:
    struct page {
        std::atomic<activity> state;
        std::atomic<cell_id> cell;
        std::atomic<bool> was_ready;
        std::atomic<std::int64_t> questions;
        std::atomic<std::int64_t> stop_at;
        task_header held;
        std::atomic<std::int64_t> position;
        std::optional<int> exit_code;
        std::int64_t made_at;
        std::size_t cancellations;
        std::array<std::atomic<cell_id>, cancellations_kept> cancelled;
        history past;
    };
    os::mapping m_memory;
    page* m_page;
};

} // namespace xspawn::workers
