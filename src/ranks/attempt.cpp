#include "ranks/attempt.hpp"

#include "base/style.hpp"
#include "os/process.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace xspawn::ranks {
namespace {

using diagnose::failure;
using std::ranges::all_of;

constexpr double wait_for_stop = 15;
constexpr double wait_for_engine = 900;
constexpr double wait_for_helpers = 5;
constexpr int exit_code_of_timeout = 124;

failure loss_of(const std::string& label, const rank_state& last, std::string how, double when) {
    return {.worker = label,
            .pid = last.row.identity.pid,
            .time = static_cast<std::int64_t>(when * 1e9),
            .loss = std::move(how)};
}

int exit_code_of(const failure& what) {
    const int code = what.error ? 1 : what.exit_code.value_or(1);
    return code < 0 ? os::exit_code_of(-code) : std::max(code, 1);
}

} // namespace

attempt::attempt(const std::vector<std::string>& labels, std::size_t world) : m_world(world) {
    for (const auto& label : labels) {
        m_ranks.push_back({label});
    }
}

void attempt::note(std::size_t number, const rank_state& state, double now) {
    auto& one = m_ranks.at(number);
    if (one.state.has_ended) {
        return;
    }
    one.has_come = true;
    one.state = state;
    for (auto* what : {&one.state.failure, &one.state.unwinding}) {
        if (*what) {
            (*what)->worker = one.label;
        }
    }
    const bool has_left_early = number < m_world && state.has_ended && !state.has_returned;
    if (state.failure || state.signal != 0 || has_left_early) {
        m_failed_at = m_failed_at.value_or(now);
    }
}

void attempt::lose(std::size_t number, const std::string& how, double when) {
    auto& one = m_ranks.at(number);
    if (!std::exchange(one.state.has_ended, true) && !one.state.failure) {
        (m_stopped_at ? one.loss : one.state.failure) = loss_of(one.label, one.state, how, when);
        m_failed_at = m_failed_at.value_or(when);
    }
}

void attempt::fail(std::string why, double now) {
    if (m_trouble.empty()) {
        m_trouble = std::move(why);
    }
    m_failed_at = m_failed_at.value_or(now);
}

void attempt::stop_with(outcome reason, double grace, double now) {
    m_stop_reason = m_stop_reason.value_or(std::move(reason));
    const bool is_at_work = is_complete() && !m_stopped_at &&
                            !all_of(world(), [](auto& one) { return one.state.has_returned; });
    if (m_grace) {
        m_grace->until = std::min(m_grace->until, now + grace);
    } else if (grace > 0 && is_at_work) {
        m_grace = {now, now + grace};
    } else {
        stop(now);
    }
}

void attempt::ask_to_stop(const std::string& headline, const std::string& places, double grace,
                          double now) {
    const auto report = headline + (places.empty() ? "" : ": ") + places + "\n";
    stop_with({"stopped", os::exit_code_of(SIGTERM), 0, headline, report}, grace, now);
}

void attempt::keep_agreement(std::int64_t stop_at) {
    if (m_grace) {
        m_grace->agreed = stop_at;
    }
}

void attempt::time_out(double limit, const progress& seen, double grace, double now) {
    const bool only_linger = all_of(world(), [](auto& one) { return one.state.has_returned; });
    const auto text =
        fmt::format("the ranks had not finished after {:g} s: {}{}", limit, seen.describe(),
                    only_linger ? ", but a thread or an exit handler was still running" : "");
    stop_with({"timed out", exit_code_of_timeout, 0, text, text + "\n"}, grace, now);
}

void attempt::wind_down(grace_period& period, double now) {
    const auto is_held = [](const rank& one) {
        return one.state.questions || one.state.has_returned || one.state.has_ended;
    };
    if (!period.agreed && all_of(world(), is_held)) {
        std::int64_t most = 0;
        for (const auto& one : world()) {
            most = std::max(most, one.state.questions.value_or(0));
        }
        period.agreed = most + 1;
    }
    period.is_half_over = now >= (period.from + period.until) / 2;
    period.has_failure |= !m_stopped_at && m_failed_at;
    if (!m_stopped_at && now >= period.until) {
        period.has_run_out = !all_of(world(), [](auto& one) { return one.state.has_returned; });
        stop(now);
    }
}

std::int64_t attempt::stop_at(std::size_t number) const {
    if (!m_grace) {
        return 0;
    }
    if (!m_grace->agreed) {
        return workers::status_page::hold;
    }
    // So far behind, it is not in step with the others, and would never get there in time.
    const bool is_behind = *m_grace->agreed - m_ranks.at(number).state.questions.value_or(0) > 3;
    return is_behind && m_grace->is_half_over ? 1 : *m_grace->agreed;
}

bool attempt::is_complete() const {
    return all_of(m_ranks, &rank::has_come);
}

bool attempt::releases() const {
    return all_of(world(), [this](const rank& one) {
        return one.state.has_returned || (m_stopped_at && one.state.has_ended);
    });
}

void attempt::advance(double now) {
    if (m_grace) {
        wind_down(*m_grace, now);
    }
    if (m_failed_at) {
        // One that is still unwinding does not count: its exception has yet to be sent back.
        const bool has_cause = std::ranges::any_of(m_ranks, [](const rank& one) {
            return one.state.failure ? !diagnose::is_knock_on(*one.state.failure)
                                     : one.state.signal != 0;
        });
        if (now - *m_failed_at >= diagnose::time_to_wait(has_cause)) {
            stop(now);
        }
    }
    if (all_of(world(), [](const rank& one) { return one.state.has_ended; })) {
        m_ranks_ended_at = m_ranks_ended_at.value_or(now);
        if (now - *m_ranks_ended_at > wait_for_helpers) {
            stop(now);
        }
    }
    const bool all_ended =
        all_of(m_ranks, [](const rank& one) { return one.state.has_ended || !one.has_come; });
    const bool has_notice = std::ranges::any_of(
        m_ranks, [](const rank& one) { return one.state.has_notice && !one.state.has_ended; });
    m_is_over = m_stopped_at ? all_ended || now - *m_stopped_at >
                                                (has_notice ? wait_for_engine : wait_for_stop)
                             : all_ended && is_complete();
}

std::vector<progress::sample> attempt::samples() const {
    std::vector<progress::sample> all;
    for (const auto& [label, has_come, state, loss] : world()) {
        const auto* ending = state.failure                  ? "failed"
                             : state.has_returned           ? "returned"
                             : state.has_ended || m_is_over ? "stopped"
                                                            : "";
        all.push_back({label, ending, state.row});
    }
    return all;
}

std::vector<failure> attempt::failures() const {
    std::vector<failure> found;
    std::vector<failure> suspects;
    std::vector<failure> ended_by_engine;
    for (const auto& [label, has_come, state, loss] : m_ranks) {
        if (state.failure) {
            found.push_back(*state.failure);
        } else if (loss || (state.unwinding && !state.has_returned)) {
            // A rank that has returned may handle exceptions as it exits, but none is a cause.
            suspects.push_back(loss ? *loss : *state.unwinding);
        } else if (state.signal != 0) {
            const auto how = fmt::format("was ended by {} from outside xspawn, such as its engine",
                                         os::signal_name(state.signal));
            ended_by_engine.push_back(loss_of(label, state, how, 0));
        }
    }
    if (found.empty()) {
        return ended_by_engine;
    }
    diagnose::sort_by_blame(found, suspects.empty() ? ended_by_engine : suspects);
    return found;
}

outcome attempt::conclude() const {
    auto result = conclude_unasked();
    const bool has_succeeded = result.state == "succeeded";
    if (!m_stop_reason || (has_succeeded && !m_grace && m_stop_reason->state == "stopped")) {
        return result;
    }
    if (!(m_grace && m_grace->has_failure && result.state == "failed")) {
        result = *m_stop_reason;
        result.has_results = has_succeeded;
    }
    const bool was_late = m_grace && m_grace->has_run_out;
    if (result.has_results && m_grace && !was_late) {
        result.report = result.state == "stopped"
                            ? result.headline + ", and all ranks returned in time\n"
                            : result.report + "All ranks then returned within their grace.\n";
    } else if (result.has_results && was_late) {
        result.report += "The grace ran out, and SIGTERM ended the ranks that had not returned. "
                         "Does each ask xspawn.stopping() once a step?\n";
    } else if (was_late) {
        result.report += "The ranks were ended before all had returned. Does each ask "
                         "xspawn.stopping() once a step?\n";
    }
    result.was_asked = true;
    return result;
}

outcome attempt::conclude_unasked() const {
    const auto found = failures();
    const bool all_returned = all_of(world(), [](auto& one) { return one.state.has_returned; });
    const bool has_succeeded = all_returned && found.empty() && m_trouble.empty();
    if (found.empty() && m_trouble.empty()) {
        const std::string text = "the ranks were stopped before they had finished";
        return has_succeeded ? outcome{"succeeded"} : outcome{"stopped", 1, 0, text, text + "\n"};
    }
    if (found.empty() || (!found.front().loss.empty() && !m_trouble.empty())) {
        return {"failed", 1, 0, m_trouble.substr(0, m_trouble.find('\n')), m_trouble + "\n"};
    }
    auto first = diagnose::first_cause(found);
    std::vector<std::string> returned;
    for (const auto& one : m_ranks) {
        if (one.state.has_returned && diagnose::is_knock_on(found.front())) {
            returned.push_back(one.label);
        }
    }
    if (!returned.empty()) {
        first.report += fmt::format(
            "{}{} {} returned without making this call. All ranks must make "
            "the same collective calls, in the same order.\n",
            bold("xspawn: "), diagnose::names_of(returned), returned.size() > 1 ? "have" : "has");
    }
    const auto at = std::ranges::find(m_ranks, found.front().worker, &rank::label);
    return {"failed",
            exit_code_of(found.front()),
            0,
            first.headline,
            first.report,
            static_cast<int>(at - m_ranks.begin()),
            first.raised};
}

} // namespace xspawn::ranks
