#include "workers/warm_template.hpp"

#include "os/files.hpp"

namespace xspawn::workers {

using namespace std::chrono_literals;

warm_template::warm_template(int pid, os::descriptor socket, std::optional<template_origin> made)
    : m_pid(pid), m_socket(std::move(socket)), m_phase(made ? phase::ready : phase::importing),
      m_made(std::move(made).value_or(template_origin{})) {}

warm_template::~warm_template() {
    if (m_pid != 0) {
        os::kill_and_reap(m_pid);
        os::remove_remains_of(m_pid);
    }
}

void warm_template::order(const template_order& what) {
    m_modules.insert(what.modules.begin(), what.modules.end());
    ++m_orders;
    m_phase = m_phase == phase::gone ? m_phase : phase::importing;
    tell(m_socket.get(), to_template::prepare(what));
}

warm_template::phase warm_template::poll() {
    while (m_phase != phase::gone && os::wait_readable(m_socket.get(), 0ms)) {
        const auto news = hear(m_socket.get());
        if (!news) {
            m_phase = phase::gone;
        } else if (from_template::ready.matches(news->fields)) {
            int done = 0;
            std::tie(m_made, done) = from_template::ready.read(news->fields);
            m_orders -= done;
            m_phase = m_orders == 0 ? phase::ready : phase::importing;
            m_unsafe_module.clear();
        } else {
            std::tie(m_unsafe_module, m_why_unsafe) = from_template::importing.read(news->fields);
        }
    }
    return m_phase;
}

warm_template::phase warm_template::await(std::chrono::milliseconds limit) {
    using clock = std::chrono::steady_clock;
    for (const auto end = clock::now() + limit; poll() == phase::importing && clock::now() < end;) {
        os::wait_readable(m_socket.get(), std::min(limit, 50ms));
    }
    return m_phase;
}

std::optional<int> warm_template::give(bool is_clone, std::span<const int> fds,
                                       const side_work& meanwhile) {
    const os::adoption adopting;
    if (tell(m_socket.get(), to_template::give(is_clone), fds)) {
        if (meanwhile) {
            meanwhile();
        }
        // A template that somebody has stopped must not hang its owner.
        const auto deadline = std::chrono::steady_clock::now() + 10s;
        while (std::chrono::steady_clock::now() < deadline) {
            if (os::wait_readable(m_socket.get(), 1s)) {
                const auto reply = hear(m_socket.get());
                const int pid = reply ? std::get<0>(from_template::given.read(reply->fields)) : -1;
                if (pid > 0) {
                    return pid;
                }
                break;
            }
        }
    }
    m_phase = phase::gone;
    return std::nullopt;
}

std::optional<int> warm_template::give_worker(int socket, int out, int err,
                                              const side_work& meanwhile) {
    const auto pid = give(false, std::array{socket, out, err}, meanwhile);
    m_pid = pid == m_pid ? 0 : m_pid;
    return pid;
}

std::unique_ptr<warm_template> warm_template::clone() {
    auto sockets = os::make_packet_sockets();
    const auto pid = give(true, std::array{sockets.far.get()}, {});
    if (!pid) {
        return nullptr;
    }
    auto copy = std::make_unique<warm_template>(*pid, std::move(sockets.near));
    copy->m_modules = m_modules;
    return copy;
}

} // namespace xspawn::workers
