#include "jobs/agent_table.hpp"

#include "base/style.hpp"

#include <fmt/format.h>

namespace xspawn::jobs {
namespace {

constexpr double wait_for_reconnection = 3;

std::vector<std::string> labels_of(const manifest& plan) {
    std::vector<std::string> labels(plan.world() + engine_named(plan.engine).helpers(),
                                    "scheduler");
    for (int rank = 0; rank < plan.world(); ++rank) {
        labels[rank] = plan.has_ranks ? fmt::format("rank {}", rank) : "the command";
    }
    return labels;
}

} // namespace

agent_table::agent_table(const manifest& plan, int number, double now)
    : attempt(labels_of(plan), plan.world()),
      seen(plan.kind == "command" || plan.is_map ? std::numeric_limits<double>::max()
                                                 : plan.hang_after,
           plan.label()),
      m_plan(plan), m_engine(engine_named(plan.engine)), m_number(number), m_began(now) {}

agent_table::entry* agent_table::admit(const std::string& name, const arrival& hello, double now) {
    const auto labels = labels_of(m_plan);
    if (hello.world != m_plan.world() || hello.rank < 0 || hello.rank >= std::ssize(labels)) {
        attempt.fail(fmt::format("the engine started a world of {} where {} ranks were asked for",
                                 hello.world, m_plan.world()),
                     now);
        return nullptr;
    }
    if (std::ranges::any_of(agents,
                            [&](auto& each) { return each.second.at.rank == hello.rank; })) {
        attempt.fail(
            fmt::format("rank {} was started a second time, on {}", hello.rank, hello.host), now);
        return nullptr;
    }
    attempt.note(hello.rank, {}, now);
    return &(agents[name] = {hello, labels[hello.rank], now});
}

agent_table::entry* agent_table::find(const std::string& name) {
    const auto found = agents.find(name);
    return found == agents.end() ? nullptr : &found->second;
}

std::string agent_table::advance(double now) {
    for (const auto& [name, one] : agents) {
        if (now - one.heard_at > m_plan.lost_after) {
            const auto how = fmt::format("was lost: nothing has come from {} for {}", one.at.host,
                                         duration_text(m_plan.lost_after));
            attempt.lose(one.at.rank, how, one.heard_at);
        } else if (one.unreachable_since > 0 &&
                   now - one.unreachable_since > wait_for_reconnection) {
            attempt.lose(one.at.rank,
                         "was lost: its agent on " + one.at.host + " was killed or cut off",
                         one.heard_at);
        }
    }
    attempt.advance(now);
    if (now - m_observed_at < std::min(1.0, m_plan.hang_after / 4) && !attempt.is_over()) {
        return {};
    }
    m_observed_at = now;
    return await_absent(now) + seen.observe(attempt.samples(), now);
}

std::string agent_table::await_absent(double now) {
    const double patience = m_engine.may_leave_host(m_plan) ? 10 : 30;
    if (attempt.is_complete() || attempt.is_stopping() || now - m_began < patience ||
        std::exchange(m_has_told_of_absent, true)) {
        return {};
    }
    return fmt::format("xspawn: waiting for the {} engine; {} of {} ranks have started.\n",
                       m_plan.engine, agents.size(), m_plan.world());
}

orders agent_table::next_orders() const {
    orders next{attempt.is_stopping(), attempt.is_over(), attempt.releases(), seen.insists()};
    next.stops_gently = attempt.stops_gently();
    for (int rank = 0; attempt.has_stop_reason() && rank < m_plan.world(); ++rank) {
        next.stop_at.push_back(attempt.stop_at(rank));
    }
    if (m_engine.is_elastic() || attempt.is_complete()) {
        next.go = {.run_id = m_plan.id, .attempt = m_number, .max_restarts = m_plan.max_restarts};
    }
    if (next.go && !m_engine.is_elastic()) {
        next.go->hosts.resize(m_plan.world());
        for (const auto& [name, one] : agents) {
            if (one.at.rank < m_plan.world()) {
                next.go->hosts[one.at.rank] = one.at.host;
            }
            if (one.at.rank == 0) {
                next.go->address = one.at.address;
                next.go->port = one.at.port;
            }
        }
    }
    return next;
}

json agent_table::overview() const {
    auto bars = json::object();
    std::vector<std::string> hosts(labels_of(m_plan).size());
    for (const auto& [name, one] : agents) {
        hosts.at(one.at.rank) = one.at.host;
        if (!attempt.has_ended(one.at.rank)) {
            bars[std::to_string(one.at.rank)] = one.bars;
        }
    }
    auto all = overview_of(seen, attempt.samples(), hosts);
    all["bars"] = std::move(bars);
    return all;
}

} // namespace xspawn::jobs
