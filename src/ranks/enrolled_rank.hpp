// A rank that is a worker of some relay: what has become of it, and how it is stopped.
#pragma once

#include "base/time.hpp"
#include "ranks/attempt.hpp"

namespace xspawn::ranks {

class enrolled_rank {
public:
    enrolled_rank(relay::client relay, int id) : m_relay(relay), m_id(id) {}

    // Only its parent knows these two. It also carries a stop on.
    void update(bool has_returned, bool has_ended) {
        namespace request = relay::request;
        const bool any_exit = has_ended && !has_returned && !is_stopping;
        auto [failure, unwinding] = m_relay(request::failure, m_id, any_exit);
        // Once it is being stopped, it may not live to answer another probe.
        unwinding = is_stopping && !unwinding ? state.unwinding : unwinding;
        state = {state.row, has_returned, has_ended, failure, unwinding, 0, state.questions};
        if (m_stop_due && (steady_time() >= *m_stop_due || m_has_answered)) {
            m_stop_due.reset();
            m_relay(request::stop, std::vector{m_id}, m_is_gentle);
        } else if (m_stop_due && !is_leaving()) {
            m_has_answered = m_relay(request::answered, std::vector{m_id});
        }
    }

    // One at work is asked first what it is handling. The others get time to leave by themselves.
    void stop(bool gently) {
        if (!std::exchange(is_stopping, true)) {
            m_is_gentle = gently;
            m_relay(relay::request::probe, std::vector{m_id}, false);
            m_stop_due = steady_time() + (is_leaving() ? 2.0 : 0.5);
        }
    }

    // See attempt::stop_at.
    void wind_down(std::int64_t stop_at) {
        if (std::exchange(m_stop_at, stop_at) != stop_at) {
            const auto questions = m_relay(relay::request::wind_down, m_id, stop_at);
            state.questions = state.questions.value_or(questions);
        }
    }

    int id() const { return m_id; }

    rank_state state;
    bool is_stopping = false;

private:
    bool is_leaving() const { return state.has_returned || state.failure; }

    relay::client m_relay;
    int m_id;
    std::optional<double> m_stop_due;
    std::int64_t m_stop_at = 0;
    bool m_has_answered = false;
    bool m_is_gentle = false;
};

} // namespace xspawn::ranks
