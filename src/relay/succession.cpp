// Both sides of succession.hpp.

#include "relay/event_loop.hpp"

namespace xspawn::relay {

void event_loop::name_heir(cell_id cell, heir successor) {
    const std::scoped_lock lock(m_mutex);
    if (successor) {
        m_heirs[cell] = std::move(successor);
    } else {
        m_heirs.erase(cell);
    }
}

void event_loop::foresee_end() {
    m_is_ending = true;
    for (const auto& [cell, successor] : std::exchange(m_heirs, {})) {
        if (m_workspace) {
            hand_over(cell, successor);
        }
    }
}

void event_loop::hand_over(cell_id cell, const heir& successor) {
    bequest left{m_marker, m_most_workers, m_socket.near.get(), m_workspace->locks(), {}};
    std::vector<int> pids;
    for (auto& [id, each] : m_workers) {
        if (!each->for_heir.empty() && each->process.status().cell() == cell) {
            each->output->read();
            each->output->release_everything();
            auto& one = left.workers.emplace_back(
                bequeathed_worker{id, each->process.identity(), each->is_awaited, {}});
            std::ranges::transform(each->for_heir, std::back_inserter(one.fds),
                                   &os::descriptor::get);
            if (each->process.is_alive()) {
                pids.push_back(one.identity.pid);
            }
        }
    }
    transcript_of(cell).flush(true); // The journal is to have all that has been read here.
    if (const int pid = pids.empty() ? 0 : successor(left); pid != 0) {
        m_workspace->leave_to(pid, pids);
        for (const auto& each : left.workers) {
            m_workers.remove(each.id);
        }
    }
}

void event_loop::adopt(const bequeathed_worker& who, cell_id cell,
                       std::vector<os::descriptor> fds) {
    {
        const std::scoped_lock lock(m_mutex);
        // Owners may yet speak of workers that the earlier relay had finished with.
        constexpr int first_new_id = 1 << 30;
        m_last_id = first_new_id;
        add_worker(who.id, who.identity, cell, fds).is_awaited = who.is_awaited;
    }
    connect()(request::wake);
}

void event_loop::serve_also(os::descriptor requests) {
    {
        const std::scoped_lock lock(m_mutex);
        m_inherited_requests = std::move(requests);
    }
    connect()(request::wake);
}

} // namespace xspawn::relay
