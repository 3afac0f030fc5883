#include "jobs/supervisor.hpp"
#include "jobs/channel.hpp"

#include "jobs/agent_table.hpp"
#include "jobs/engine_run.hpp"
#include "jobs/item_dealer.hpp"
#include "jobs/job_writer.hpp"
#include "jobs/peeks.hpp"
#include "os/files.hpp"
#include "os/network.hpp"
#include "os/program.hpp"
#include "os/survey.hpp"

#include <fmt/format.h>

#include <thread>

namespace xspawn::jobs {
namespace {

using namespace std::chrono_literals;

std::string address_for(const manifest& plan) {
    if (!plan.address.empty()) {
        return os::resolve(plan.address);
    }
    if (!plan.rdzv_endpoint.empty()) {
        return os::address_towards(plan.rdzv_endpoint.substr(0, plan.rdzv_endpoint.rfind(':')));
    }
    return engine_named(plan.engine).may_leave_host(plan) ? os::outward_address() : os::loopback;
}

class supervisor {
public:
    // `items` is null unless the job is a map.
    supervisor(const job& work, job_writer& writer, item_dealer* items, int owner)
        : m_job(work), m_plan(work.plan()), m_engine(engine_named(m_plan.engine)), m_writer(writer),
          m_journal(writer.journal()), m_items(items), m_channel(address_for(m_plan)),
          m_owner(os::facts_of(owner)) {
        serve_agents();
        if (m_items != nullptr) {
            serve_items();
        }
    }

    outcome run() {
        while (true) {
            const auto at = publish_contact();
            begin_attempt(m_restarts);
            engine_run running(at);
            auto result = follow(running);
            while (await_requeue(running, result)) {
                begin_attempt(m_restarts + m_requeues);
                result = follow(running);
            }
            // A command that runs a notebook keeps the limit itself, to say where that was.
            if (m_plan.kind == "command" && m_plan.timeout > 0 && result.exit_code == 124) {
                result.state = "timed out";
            }
            const bool is_clean = m_agents->attempt.is_complete() &&
                                  !m_agents->attempt.has_stop_reason() &&
                                  result.state == "succeeded";
            // sbatch notices the end only after a long wait, and has no more to tell.
            if (!running.await(is_clean && !m_plan.batch         ? 30s
                               : m_agents->attempt.is_complete() ? 1s
                                                                 : 0s)) {
                running.terminate();
            }
            if (const auto line = m_engine.cancel(m_plan); !line.empty() && !is_clean) {
                os::run_briefly(line, 20s);
            }
            if (m_engine.is_elastic() || !announce_restart(result)) {
                return result;
            }
        }
    }

    bool has_lost_owner() const {
        const auto now = m_owner ? os::facts_of(m_owner->pid) : std::nullopt;
        return m_owner && (!now || now->has_ended || now->started != m_owner->started);
    }

private:
    void begin_attempt(int number) {
        m_agents.emplace(m_plan, number, steady_time());
        if (m_items != nullptr) {
            m_items->begin_attempt(steady_time());
        }
    }

    host_plan publish_contact() {
        auto reach = m_channel.reached_at();
        reach.folder = m_job.folder();
        reach.engine_port = os::listen_on(reach.address).port;
        m_job.write("contact.json", reach);
        if (m_plan.nnodes > 1 && m_engine.is_joined()) {
            const bool is_numbered = !m_engine.is_elastic() || m_plan.rdzv_backend == "static";
            m_journal.notice(
                fmt::format("xspawn: on each other host, run: xspawn join {}{}\n"
                            "        If it has no such folder, copy this one there first.\n",
                            is_numbered ? "--node-rank N " : "", reach.folder));
        }
        return {m_plan, m_job.folder(), reach, os::own_program(), m_plan.python, reach.address};
    }

    bool await_requeue(engine_run& running, const outcome& last) {
        if (!std::exchange(m_was_signalled, false) || last.state == "timed out") {
            return false;
        }
        for (const double end = steady_time() + 300; steady_time() < end && !running.await(1s);) {
            const auto count = m_engine.requeues(m_plan);
            if (!count || m_job.asked_grace() || has_lost_owner()) {
                break;
            }
            if (*count > m_requeues) {
                m_requeues = *count;
                m_journal.notice(fmt::format("{}xspawn: {} has put job {} back in its queue.\n",
                                             last.report, m_plan.engine, m_plan.id));
                return true;
            }
        }
        return false;
    }

    bool announce_restart(const outcome& result) {
        if (result.state != "failed" || result.was_asked || m_restarts >= m_plan.max_restarts) {
            return false;
        }
        m_journal.notice(fmt::format("{}xspawn: restarting the ranks ({} of {}).\n", result.report,
                                     ++m_restarts, m_plan.max_restarts));
        return true;
    }

    // Until an attempt is over which the engine will not repeat by itself.
    outcome follow(engine_run& running) {
        std::optional<outcome> earlier;
        while (true) {
            while (!m_agents->attempt.is_over()) {
                hear();
                if (const auto code = running.any_exit()) {
                    m_agents->attempt.fail(engine_trouble(running, *code), steady_time());
                }
                check_limits();
                m_journal.notice(m_agents->advance(steady_time()));
                give_orders();
            }
            auto result = m_agents->attempt.conclude();
            if (earlier && m_agents->agents.empty() && !m_agents->attempt.has_stop_reason()) {
                return *earlier; // The engine gave up instead.
            }
            if (!m_engine.is_elastic() || !announce_restart(result)) {
                return result;
            }
            earlier = result;
            begin_attempt(m_restarts);
        }
    }

    std::string engine_trouble(const engine_run& running, int code) const {
        constexpr std::size_t tail = 3000;
        const auto path = m_job.folder() / "engine.log";
        std::error_code ignored;
        const auto size = fs::file_size(path, ignored);
        const auto log = os::read_part(path, size - std::min<std::size_t>(size, tail), tail);
        return fmt::format("{} {} before the ranks had ended{}{}", running.name(),
                           os::describe_exit(code), log.empty() ? "" : "\nIts last output:\n", log);
    }

    void check_limits() {
        auto& attempt = m_agents->attempt;
        const double now = steady_time();
        if (m_plan.timeout > 0 && now - m_began > m_plan.timeout && !attempt.has_stop_reason()) {
            attempt.time_out(m_plan.timeout, m_agents->seen, m_plan.grace, now);
        }
        const bool is_warned = std::exchange(m_is_warned, false) && !attempt.is_failing();
        const auto grace = os::take_signal() != 0 || is_warned || has_lost_owner()
                               ? m_plan.grace
                               : m_job.asked_grace();
        if (grace && !attempt.is_stopping()) {
            const bool has_places =
                !m_agents->agents.empty() && m_plan.kind != "command" && !m_plan.is_map;
            attempt.ask_to_stop(fmt::format("job {} was stopped{}", m_plan.id,
                                            is_warned ? " on its engine's warning" : ""),
                                has_places ? m_agents->seen.describe() : "", *grace, now);
        }
    }

    void hear() {
        const auto end = steady_time() + 0.05;
        for (auto wait = 50ms; steady_time() < end; wait = 0ms) {
            const auto message = m_channel.receive(wait);
            if (!message) {
                return;
            }
            take(message->route, message->fields);
        }
    }

    void take(const std::string& route, const json& fields) {
        const double now = steady_time();
        const bool is_new = from_agent::hello.matches(fields);
        auto* from = is_new ? m_agents->admit(fields.at("agent"),
                                              std::get<0>(from_agent::hello.read(fields)), now)
                            : m_agents->find(fields.at("agent"));
        if (from == nullptr) {
            m_channel.send(route, orders{.stop = true, .dismiss = true});
            return;
        }
        from->route = route;
        from->heard_at = now;
        from->unreachable_since = 0;
        const std::int64_t number = fields.at("number");
        if (number != std::exchange(from->next_number, number + 1) && !is_new) {
            m_journal.notice("xspawn: the connection to " + from->label +
                             " broke; output may be missing.\n");
        }
        m_messages(fields, *from);
    }

    void serve_agents() {
        using sender = agent_table::entry&;
        m_messages.on(from_agent::hello,
                      [this](sender, const arrival& at) { m_writer.begin_result(at.rank); });
        m_messages.on(from_agent::output, [this](sender from, const auto& type, json content) {
            m_journal.append({from.at.rank, from.label, type, std::move(content)});
        });
        m_messages.on(from_agent::result, [this](sender from, const std::string& bytes) {
            m_writer.add_to_result(from.at.rank, bytes);
        });
        m_messages.on(from_agent::peeked, [this](sender from, const auto& id, const auto& bytes) {
            m_peeks.answer(id, from.at.rank, bytes);
        });
        m_messages.on(from_agent::status, [this](sender from, const ranks::rank_state& state,
                                                 std::string bars, std::size_t size) {
            from.bars = std::move(bars);
            m_was_signalled |= state.is_warned || state.has_notice;
            m_is_warned |= state.is_warned && !m_agents->attempt.has_stop_reason();
            m_agents->attempt.note(from.at.rank, state, from.heard_at);
            const auto* result = m_writer.result_of(from.at.rank);
            if (size > 0 && (result == nullptr || size != result->size())) {
                m_agents->attempt.fail(
                    "part of the result of " + from.label + " was lost on its way", from.heard_at);
            }
        });
    }

    void serve_items() {
        using sender = agent_table::entry&;
        m_messages.on(from_agent::claim, [this](sender from, int number, std::size_t wanted) {
            from.grant = {number, m_items->deal(wanted)};
        });
        m_messages.on(from_agent::records,
                      [this](sender from, const std::string& bytes, bool is_last) {
                          m_items->keep(from.at.rank, bytes, is_last);
                      });
        m_messages.on(from_agent::oldest, [this](sender from, const auto& item) {
            m_items->note_oldest(from.at.rank, item);
        });
    }

    void give_orders() {
        const double now = steady_time();
        const bool is_due = now - m_ordered_at >= 0.5 || m_agents->attempt.is_over();
        auto wanted = m_agents->next_orders();
        wanted.peeks = m_peeks.questions();
        json next = wanted;
        if (is_due) {
            m_ordered_at = now;
            auto overview = m_agents->overview();
            if (m_items != nullptr) {
                overview["progress"] = m_items->progress_line(now);
            }
            m_writer.describe(std::move(overview));
        }
        for (auto& [name, one] : m_agents->agents) {
            next["grant"] = one.grant;
            if ((is_due || next != one.last_orders) && !m_channel.send(one.route, next) &&
                one.unreachable_since == 0) {
                one.unreachable_since = now;
            }
            one.last_orders = next;
        }
    }

    const job& m_job;
    const manifest& m_plan;
    const engine& m_engine;
    job_writer& m_writer;
    journal_writer& m_journal;
    item_dealer* m_items;
    peek_folder m_peeks{m_job.folder()};
    supervisor_end m_channel;
    std::optional<os::process_facts> m_owner;
    dispatcher<agent_table::entry&> m_messages;
    std::optional<agent_table> m_agents;
    bool m_is_warned = false;
    bool m_was_signalled = false;
    int m_restarts = 0;
    int m_requeues = 0;
    double m_began = steady_time();
    double m_ordered_at = 0;
};

} // namespace

void supervise_job(const job& work, int owner) {
    os::catch_signals({SIGTERM, SIGINT});
    os::ignore_signal(os::sighup);
    workers::workspace::remove_abandoned();
    job_writer writer(work);
    std::optional<item_dealer> items;
    outcome result;
    bool is_abandoned = false;
    try {
        if (work.plan().is_map) {
            items.emplace(work);
        }
        supervisor running(work, writer, items ? &*items : nullptr, owner);
        result = running.run();
        result = items ? items->conclude(result) : result;
        is_abandoned = running.has_lost_owner() && work.plan().label().empty();
    } catch (const std::exception& error) {
        const auto text = fmt::format("job {} could not go on: {}", work.plan().id, error.what());
        result = {"failed", 1, 0, text, text + "\n"};
    }
    fs::remove(work.folder() / "contact.json");
    if (is_abandoned) {
        fs::remove_all(work.folder());
        return;
    }
    // A map counts as running until a full disk has room for its results, or it is stopped.
    if (items && !items->catch_up()) {
        writer.journal().notice(
            "xspawn: the disk is full. The results wait until there is room.\n");
        while (!items->catch_up() && os::take_signal() == 0 && !work.asked_grace()) {
            std::this_thread::sleep_for(500ms);
        }
    }
    writer.conclude(result);
    while (!writer.catch_up() && os::take_signal() == 0) {
        std::this_thread::sleep_for(500ms);
    }
}

} // namespace xspawn::jobs
