#include "launch/attempt.hpp"

#include "diagnose/style.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace xspawn::launch {
namespace {

// Seconds.
constexpr double wait_for_peers = 0.1;
constexpr double wait_for_cause = 1;
constexpr double wait_for_stop = 15;
constexpr double wait_for_helpers = 5;
constexpr double wait_for_reconnection = 3;

bool has_returned(const attempt::agent& one) {
    return one.status.value("returned", false);
}

diagnose::failure loss_of(const attempt::agent& one, const std::string& how) {
    diagnose::failure what;
    what.worker = one.label;
    what.pid = one.status.value("row", json::object()).value("pid", 0);
    what.time = static_cast<std::int64_t>(one.heard_at * 1e9);
    what.loss = how;
    return what;
}

int exit_code_of(const diagnose::failure& what) {
    const int code = what.error ? 1 : what.exit_code.value_or(1);
    return code < 0 ? os::exit_code_of(-code) : std::max(code, 1);
}

} // namespace

attempt::attempt(const manifest& plan, int number, double now)
    : m_plan(plan), m_engine(engine_named(plan.engine)), m_number(number), m_began(now),
      m_watch(plan.kind == "command" ? std::numeric_limits<double>::max() : plan.hang_after) {}

attempt::agent* attempt::admit(const std::string& name, const json& hello, double now) {
    const int rank = hello.at("rank");
    const int world = hello.at("world");
    if (world != m_plan.world() || rank < 0 || rank >= world + m_engine.helpers()) {
        fail(fmt::format("the engine started a world of {} where {} ranks were asked for", world,
                         m_plan.world()),
             now);
        return nullptr;
    }
    if (std::ranges::any_of(m_agents, [&](auto& entry) { return entry.second.rank == rank; })) {
        fail(fmt::format("rank {} was started a second time, on {}", rank,
                         hello.at("host").get<std::string>()),
             now);
        return nullptr;
    }
    if (rank == 0) {
        m_store = hello;
    }
    const auto label = rank < world ? fmt::format("rank {}", rank) : "scheduler";
    return &(m_agents[name] = {.rank = rank,
                               .label = m_plan.has_ranks ? label : "the command",
                               .host = hello.at("host"),
                               .heard_at = now});
}

attempt::agent* attempt::find(const std::string& name) {
    const auto found = m_agents.find(name);
    return found == m_agents.end() ? nullptr : &found->second;
}

void attempt::note_status(agent& from, const json& status, double now) {
    if (from.has_ended) {
        return;
    }
    from.status = status;
    from.has_ended = status.at("op") == "end";
    if (status.contains("failure")) {
        from.failure = status["failure"].get<diagnose::failure>();
        from.failure->worker = from.label;
    }
    if (from.failure || status.contains("signal")) {
        m_failed_at = m_failed_at.value_or(now);
    }
}

void attempt::lose(agent& one, const std::string& how) {
    if (!std::exchange(one.has_ended, true) && !one.failure && !m_stopped_at) {
        one.failure = loss_of(one, how);
        m_failed_at = m_failed_at.value_or(one.heard_at);
    } else if (!one.failure) {
        one.status["loss"] = how;
    }
}

void attempt::fail(std::string why, double now) {
    if (m_trouble.empty()) {
        m_trouble = std::move(why);
    }
    m_failed_at = m_failed_at.value_or(now);
}

void attempt::stop(double now) {
    m_stopped_at = m_stopped_at.value_or(now);
}

bool attempt::is_complete() const {
    return std::ssize(m_agents) == m_plan.world() + m_engine.helpers();
}

bool attempt::all_ranks(bool (*test)(const agent&)) const {
    return is_complete() && std::ranges::all_of(m_agents, [&](const auto& entry) {
               return entry.second.rank >= m_plan.world() || test(entry.second);
           });
}

std::string attempt::advance(double now) {
    for (auto& [name, one] : m_agents) {
        if (one.has_ended) {
            continue;
        }
        if (now - one.heard_at > m_plan.lost_after) {
            lose(one, fmt::format("was lost: nothing has come from {} for {}", one.host,
                                  diagnose::duration_text(m_plan.lost_after)));
        } else if (one.unreachable_since > 0 &&
                   now - one.unreachable_since > wait_for_reconnection) {
            lose(one, fmt::format("was lost: its agent on {} was killed or cut off", one.host));
        }
    }
    if (m_failed_at) {
        const auto known = failures();
        const bool has_cause = !known.empty() && !diagnose::is_knock_on(known.front());
        if (now - *m_failed_at >= (has_cause ? wait_for_peers : wait_for_cause)) {
            stop(now);
        }
    }
    if (all_ranks([](const agent& one) { return one.has_ended; })) {
        m_ranks_ended_at = m_ranks_ended_at.value_or(now);
        if (now - *m_ranks_ended_at > wait_for_helpers) {
            stop(now);
        }
    }
    const bool all_ended =
        std::ranges::all_of(m_agents, [](const auto& entry) { return entry.second.has_ended; });
    m_is_over = m_stopped_at ? all_ended || now - *m_stopped_at > wait_for_stop
                             : all_ended && is_complete();
    return await_absent(now) + watch(now);
}

std::string attempt::await_absent(double now) {
    const double patience = m_engine.may_leave_host(m_plan) ? 10 : 30;
    if (is_complete() || m_stopped_at || now - m_began < patience ||
        std::exchange(m_has_told_of_absent, true)) {
        return {};
    }
    return fmt::format("xspawn: waiting for the {} engine; {} of {} ranks have started.\n",
                       m_plan.engine, m_agents.size(), m_plan.world());
}

std::string attempt::watch(double now) {
    if (now - m_watched_at < std::min(1.0, m_plan.hang_after / 4) && !m_is_over) {
        return {};
    }
    m_watched_at = now;
    std::map<int, json> rows;
    for (int rank = 0; rank < m_plan.world(); ++rank) {
        rows[rank]["label"] = m_plan.has_ranks ? fmt::format("rank {}", rank) : "the command";
    }
    for (const auto& [name, one] : m_agents) {
        if (rows.contains(one.rank)) {
            rows[one.rank].update(one.status.value("row", json::object()));
            rows[one.rank]["label"] = one.label;
            rows[one.rank]["fate"] = one.failure         ? "failed"
                                     : has_returned(one) ? "returned"
                                     : one.has_ended     ? "stopped"
                                                         : "";
        }
    }
    auto listed = json::array();
    for (auto& [rank, row] : rows) {
        row["fate"] =
            m_is_over && row.value("fate", "").empty() ? "stopped" : row.value("fate", "");
        listed.push_back(std::move(row));
    }
    return m_watch.observe(listed, now);
}

json attempt::orders() const {
    json orders{{"release", all_ranks(has_returned)},
                {"stop", m_stopped_at.has_value()},
                {"dismiss", m_is_over},
                {"attempt", m_number},
                {"insists", m_watch.insists()}};
    if (m_engine.is_elastic()) {
        orders["go"] = json::object();
    } else if (is_complete()) {
        std::vector<std::string> hosts(static_cast<std::size_t>(m_plan.world()));
        for (const auto& [name, one] : m_agents) {
            if (one.rank < m_plan.world()) {
                hosts[static_cast<std::size_t>(one.rank)] = one.host;
            }
        }
        orders["go"] = {
            {"hosts", hosts}, {"address", m_store.at("address")}, {"port", m_store.at("port")}};
    }
    return orders;
}

std::vector<diagnose::failure> attempt::failures() const {
    std::vector<diagnose::failure> found;
    std::vector<diagnose::failure> suspects;
    std::vector<diagnose::failure> ended_by_engine;
    for (const auto& [name, one] : m_agents) {
        if (one.failure) {
            found.push_back(*one.failure);
        } else if (one.status.contains("loss")) {
            suspects.push_back(loss_of(one, one.status["loss"]));
        } else if (one.status.contains("unwinding")) {
            suspects.push_back(one.status["unwinding"].get<diagnose::failure>());
            suspects.back().worker = one.label;
        } else if (one.status.contains("signal")) {
            ended_by_engine.push_back(
                loss_of(one, fmt::format("was ended by {} from outside xspawn, such as its engine",
                                         os::signal_name(one.status["signal"]))));
        }
    }
    if (found.empty()) {
        return ended_by_engine;
    }
    if (suspects.empty()) {
        suspects = std::move(ended_by_engine);
    }
    diagnose::sort_by_blame(found, suspects);
    return found;
}

outcome attempt::conclude() const {
    const auto found = failures();
    if (found.empty() && m_trouble.empty()) {
        return {all_ranks(has_returned) ? "succeeded" : "stopped"};
    }
    if (found.empty() || (!found.front().loss.empty() && !m_trouble.empty())) {
        return {"failed", 1, 0, m_trouble.substr(0, m_trouble.find('\n')), m_trouble + "\n"};
    }
    const auto& first = found.front();
    outcome result{
        "failed", exit_code_of(first),    0, diagnose::headline(first), diagnose::report(found),
        -1,       first.error.has_value()};
    std::vector<std::string> returned;
    for (const auto& [name, one] : m_agents) {
        result.rank = one.label == first.worker ? one.rank : result.rank;
        if (has_returned(one) && diagnose::is_knock_on(first)) {
            returned.push_back(one.label);
        }
    }
    std::ranges::sort(returned);
    result.report += note_on_returned(returned);
    return result;
}

json attempt::overview() const {
    auto bars = json::object();
    for (const auto& [name, one] : m_agents) {
        if (!one.has_ended) {
            bars[std::to_string(one.rank)] = one.status.value("bars", "");
        }
    }
    return {{"summary", m_watch.summary()}, {"bars", bars}};
}

} // namespace xspawn::launch
