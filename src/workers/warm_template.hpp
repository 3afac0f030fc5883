// The owner's handle on one template process; template_server.hpp has the other side.
// It is passive: it hears of the template's progress only when polled.
#pragma once

#include "workers/messages.hpp"

#include <functional>
#include <memory>

namespace xspawn::workers {

class warm_template {
public:
    enum class phase { importing, ready, gone };
    using side_work = std::function<void()>;
    struct child {
        int pid;
        os::descriptor socket;
    };

    // A template that is ready, if `made` is given, and otherwise one that awaits order().
    warm_template(int pid, os::descriptor socket, std::optional<template_origin> made = {});
    warm_template(const warm_template&) = delete;
    warm_template& operator=(const warm_template&) = delete;
    ~warm_template();

    void order(const template_order& what);
    phase poll();
    // The limit is for one that somebody has stopped, which must not hang its owner.
    phase await(std::chrono::milliseconds limit = std::chrono::minutes(5));
    // The template begins the fork that the next of the two calls below needs. Until that call, or
    // `call_off_fork`, it does nothing else.
    void begin_fork();
    void call_off_fork();
    // Both give nothing if the template has gone. The new process is the caller's own child.
    // `meanwhile` is called while the template forks.
    std::optional<child> give_worker(int out, int err, const side_work& meanwhile);
    std::unique_ptr<warm_template> clone();

    int pid() const { return m_pid; }
    bool has_reported() const { return !m_made.command.empty(); }
    const template_origin& made() const { return m_made; }
    const std::set<std::string>& modules() const { return m_modules; }
    // The module whose import ended the template, if one did, and what it does, if that is known.
    const std::string& unsafe_module() const { return m_unsafe_module; }
    const std::string& why_unsafe() const { return m_why_unsafe; }

private:
    struct begun_fork {
        int owner; // A fork of the owner inherits this record, and must leave the template alone.
        os::descriptor socket;
        os::descriptor gate;
    };

    std::optional<child> finish_fork(const side_work& meanwhile);
    std::optional<received> await_answer();

    int m_pid;        // 0 once it has become a worker.
    int m_orders = 0; // Those that it has yet to report on.
    os::descriptor m_socket;
    std::optional<begun_fork> m_fork;
    phase m_phase;
    template_origin m_made;
    std::set<std::string> m_modules;
    std::string m_unsafe_module;
    std::string m_why_unsafe;
};

} // namespace xspawn::workers
