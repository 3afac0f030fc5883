#include "jobs/engine_run.hpp"

#include "os/network.hpp"
#include "workers/sweep.hpp"

#include <fmt/format.h>

#include <thread>

namespace xspawn::jobs {

using namespace std::chrono_literals;

engine_run::engine_run(const host_plan& at)
    : m_guard(fs::path(at.program).parent_path() / workers::guardian_name) {
    const auto null = os::open_null();
    for (auto& [arguments, variables] : engine_named(at.plan.engine).start(at)) {
        m_name = arguments.front() == at.program ? "an agent" : "the " + at.plan.engine + " engine";
        variables[session_variable] = m_guard.id();
        variables.merge(variables_for(at.plan));
        m_processes.emplace_back(os::command{arguments, variables, {null.get(), 1, 2}});
        m_guard.guard(m_processes.back().pid());
    }
}

std::optional<int> engine_run::any_exit() {
    m_guard.keep_guarded();
    for (auto& each : m_processes) {
        if (each.exit_code()) {
            return each.exit_code();
        }
    }
    return std::nullopt;
}

bool engine_run::await(std::chrono::seconds limit) {
    const auto end = std::chrono::steady_clock::now() + limit;
    m_guard.keep_guarded();
    const auto has_ended = [](os::child& each) { return each.exit_code().has_value(); };
    while (!std::ranges::all_of(m_processes, has_ended)) {
        if (std::chrono::steady_clock::now() >= end) {
            return false;
        }
        std::this_thread::sleep_for(5ms);
    }
    return true;
}

void engine_run::terminate() {
    for (auto& each : m_processes) {
        each.signal(SIGTERM);
    }
    await(5s);
}

int join_job(const job& work, const fs::path& program, const std::string& python,
             const std::string& address, int node_rank) {
    const auto& plan = work.plan();
    if (plan.nnodes < 2 || !engine_named(plan.engine).is_joined()) {
        throw std::invalid_argument("only a torchrun or mindspore job of several hosts is joined");
    }
    const auto known = work.read("contact.json");
    if (known.empty()) {
        throw std::runtime_error("job " + plan.id +
                                 " is not running, or this copy of its folder "
                                 "was made before it had started");
    }
    if (node_rank < 1 || node_rank >= plan.nnodes) {
        throw std::invalid_argument(
            fmt::format("--node-rank must be from 1 to {}", plan.nnodes - 1));
    }
    const auto reach = known.get<contact>();
    const auto own = address.empty() ? os::address_towards(reach.address) : os::resolve(address);
    os::catch_signals({SIGTERM, SIGINT, os::sighup});
    engine_run running({plan, work.folder(), reach, program, python, own, node_rank, false});
    while (!running.await(1s)) {
        if (const int signal = os::take_signal()) {
            running.terminate();
            return os::exit_code_of(signal);
        }
    }
    return running.any_exit() == 0 ? 0 : 1;
}

} // namespace xspawn::jobs
