// The agents of one attempt, as their supervisor sees them: who has come, who is lost, and what
// they are to do next. Passive, and told the time.
#pragma once

#include "jobs/engine.hpp"
#include "jobs/messages.hpp"

namespace xspawn::jobs {

class agent_table {
public:
    struct entry {
        arrival at;
        std::string label;
        double heard_at = 0;
        double unreachable_since = 0;
        std::string route;
        std::int64_t next_number = 1;
        std::string bars;
        json last_orders;
        item_grant grant;
    };

    agent_table(const manifest& plan, int number, double now);

    // Null if its rank is taken or out of range, which fails the attempt.
    entry* admit(const std::string& name, const arrival& hello, double now);
    entry* find(const std::string& name);
    // Looks at the clock. Returns a notice for the journal, or nothing.
    std::string advance(double now);
    orders next_orders() const;
    // For ranks.json.
    json overview() const;

    std::map<std::string, entry> agents;
    ranks::attempt attempt;
    ranks::progress seen;

private:
    std::string await_absent(double now);

    const manifest& m_plan;
    const engine& m_engine;
    int m_number;
    double m_began;
    double m_observed_at = 0;
    bool m_has_told_of_absent = false;
};

} // namespace xspawn::jobs
