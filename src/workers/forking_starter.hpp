// Templates that fork. A start waits for one only while that loads values.
#pragma once

#include "workers/starter.hpp"

#include <list>

namespace xspawn::workers {

class forking_starter final : public starter {
public:
    void begin_fork(const conditions& wanted) override;
    void call_off_forks() override;
    bool is_worth_awaiting(const conditions& wanted,
                           const std::set<std::string>& packages) override;
    void keep_values(const std::set<std::string>& keys) override;
    void adopt(std::unique_ptr<warm_template> forked) override;
    void release() override;

private:
    // A serving template, and the one that is to replace it.
    struct slot {
        conditions wanted;
        std::string values; // Their key.
        std::unique_ptr<warm_template> serving;
        std::unique_ptr<warm_template> coming;
        std::int64_t checked_in_cell = -1;
        std::chrono::steady_clock::time_point checked_at;
        bool is_outdated = false; // Whether the last check found an installed package changed.
    };

    void poll() override;
    started_worker start_warm(const request& asked) override;
    void prepare_for(const conditions& wanted) override;
    json list_templates() const override;

    void poll(slot& each);
    void grow(slot& which);
    // One that was made for the same sort of worker is preferred.
    slot* find(const conditions& wanted, std::string& why_not);
    slot* find(const conditions& wanted, bool is_same_use, std::string& why_not);
    slot* find_holder(const conditions& wanted, const std::string& key);
    slot* add_holder(const slot& plain, const offered_values& values);
    static started_worker start_if_fresh(slot& which, const request& asked);
    static std::string staleness(slot& which, const conditions& wanted, std::int64_t cell);

    std::list<slot> m_slots;   // The last used first.
    std::list<slot> m_holders; // Likewise, those that hold values.
    std::set<std::string> m_unloadable;
};

} // namespace xspawn::workers
