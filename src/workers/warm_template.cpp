#include "workers/warm_template.hpp"

#include "os/files.hpp"

namespace xspawn::workers {

using namespace std::chrono_literals;

warm_template::warm_template(int pid, os::descriptor socket, std::optional<template_origin> made)
    : m_pid(pid), m_socket(std::move(socket)), m_phase(made ? phase::ready : phase::importing),
      m_made(std::move(made).value_or(template_origin{})) {}

warm_template::~warm_template() {
    call_off_fork();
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
    // During a fork, the only news can be the answer to that.
    while (m_phase != phase::gone && !m_fork && os::wait_readable(m_socket.get(), 0ms)) {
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

void warm_template::begin_fork() {
    if (m_fork) {
        return;
    }
    auto sockets = os::make_packet_sockets();
    auto gate = os::can_adopt() ? os::make_packet_sockets() : os::socket_ends{};
    std::vector<int> fds{sockets.far.get()};
    if (gate.far) {
        fds.push_back(gate.far.get());
    }
    tell(m_socket.get(), to_template::branch(), fds);
    m_fork = {os::own_pid(), std::move(sockets.near), std::move(gate.near)};
}

void warm_template::call_off_fork() {
    if (const auto begun = std::exchange(m_fork, {}); begun && begun->owner == os::own_pid()) {
        os::shut_down(begun->gate.get());
        m_phase = await_answer() ? m_phase : phase::gone;
    }
}

// A template that somebody has stopped must not hang its owner.
std::optional<received> warm_template::await_answer() {
    const auto deadline = std::chrono::steady_clock::now() + 10s;
    while (std::chrono::steady_clock::now() < deadline) {
        if (os::wait_readable(m_socket.get(), 1s)) {
            return hear(m_socket.get());
        }
    }
    return std::nullopt;
}

std::optional<warm_template::child> warm_template::finish_fork(const side_work& meanwhile) {
    begin_fork();
    auto begun = std::exchange(m_fork, {}).value();
    const os::adoption adopting;
    if (begun.gate) {
        os::deliver(begun.gate.get(), "!");
    }
    if (meanwhile) {
        meanwhile();
    }
    const auto answer = await_answer();
    const int pid = answer ? std::get<0>(from_template::given.read(answer->fields)) : -1;
    if (pid > 0) {
        return child{pid, std::move(begun.socket)};
    }
    m_phase = phase::gone;
    return std::nullopt;
}

std::optional<warm_template::child> warm_template::give_worker(int out, int err,
                                                               const side_work& meanwhile) {
    auto worker = finish_fork(meanwhile);
    if (!worker) {
        return std::nullopt;
    }
    m_pid = worker->pid == m_pid ? 0 : m_pid;
    if (!tell(worker->socket.get(), to_template::work(), std::array{out, err})) {
        os::kill_and_reap(worker->pid);
        return std::nullopt;
    }
    return worker;
}

std::unique_ptr<warm_template> warm_template::clone() {
    auto branch = finish_fork({});
    if (!branch) {
        return nullptr;
    }
    auto copy = std::make_unique<warm_template>(branch->pid, std::move(branch->socket));
    copy->m_modules = m_modules;
    return copy;
}

} // namespace xspawn::workers
