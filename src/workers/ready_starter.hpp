// Where nothing can fork: several templates stand ready, and each becomes one worker.
#pragma once

#include "workers/starter.hpp"

#include <array>
#include <list>

namespace xspawn::workers {

class ready_starter final : public starter {
public:
    bool is_worth_awaiting(const conditions& wanted,
                           const std::set<std::string>& packages) override;
    void release() override;

private:
    struct spare {
        conditions wanted;
        std::unique_ptr<warm_template> process;
    };
    // The most starts that a cell has made.
    struct demand {
        std::int64_t cell = -1;
        std::size_t in_cell = 0;
        std::size_t most = 0;
    };

    void poll() override;
    started_worker start_warm(const request& asked) override;
    void prepare_for(const conditions& wanted) override;
    json list_templates() const override;

    demand& demand_for(const conditions& wanted) {
        return m_demand.at(wanted.varying.empty() ? 0 : 1);
    }
    void order(spare& one, std::size_t place);
    void top_up(const conditions& wanted);
    std::string changes_on_disk(const template_origin& made, std::int64_t cell);

    std::list<spare> m_spares;      // The oldest first.
    std::array<demand, 2> m_demand; // Of plain workers, and of ranks.
    std::size_t m_bytes_of_one = 0; // As the latest has reported.
    // The files that were last found unchanged. The others have mostly the same.
    std::map<std::string, std::int64_t> m_checked;
    std::int64_t m_checked_in_cell = -1;
    std::chrono::steady_clock::time_point m_checked_at;
};

} // namespace xspawn::workers
