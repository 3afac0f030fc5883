// Starts an owner's workers: from a template if one is ready and provably fresh, and otherwise
// cold. It waits for a template only while that loads values. Thread-safe.
//
// A new interpreter runs `conditions::command` with "worker" or "template" appended, and finds its
// socket at descriptor 3.
#pragma once

#include "workers/warm_template.hpp"

#include <list>
#include <mutex>

namespace xspawn::workers {

struct started_worker {
    int pid = 0;
    os::descriptor socket;
    std::string why_cold; // Empty if it came from a template.
};

// Large values that a template can load once, for all the workers that it forks.
struct offered_values {
    std::string key; // The same for the same values. Empty if there are none.
    std::string snapshot;
};

class starter {
public:
    // `why_cold`, if given, rules a template out. `cell` bounds how often files are checked.
    started_worker start(const conditions& wanted, int out, int err, std::string why_cold,
                         std::int64_t cell, const offered_values& values = {});
    // Ends the templates that hold any other values.
    void keep_values(const std::set<std::string>& keys);
    // Sees to it, in the background, that a template for `wanted` has these modules.
    void warm(const conditions& wanted, const std::vector<std::string>& modules,
              double idle_seconds);
    // Whether a template for `wanted` is on its way that has a package which the serving one lacks.
    bool is_worth_awaiting(const conditions& wanted, const std::set<std::string>& packages);
    // Takes over the template that a worker forked at birth.
    void adopt(int pid, os::descriptor socket, const template_origin& made);
    void release();
    // {"templates": [{"pid", "ready", "has_values", "cpu_seconds", "memory"}],
    //  "left_out": {MODULE: WHY}}
    json describe();

private:
    // A serving template, and the one that is to replace it.
    struct slot {
        conditions wanted;
        std::string values; // Their key.
        std::unique_ptr<warm_template> serving;
        std::unique_ptr<warm_template> coming;
        std::int64_t checked_in_cell = -1;
        std::chrono::steady_clock::time_point checked_at;
    };

    struct exclusions {
        std::map<std::string, std::string> left_out;
        std::set<std::string> untried; // Left out too, but not with their submodules.
    };

    exclusions& exclusions_of(const slot& which) {
        return which.wanted.varying.empty() ? m_for_workers : m_for_ranks;
    }
    // Collects templates that have exited, and replaces those that met an unsafe import.
    void poll();
    void grow(slot& which);
    void leave_out(exclusions& from, const std::string& unsafe_module, const std::string& why);
    slot* find(const conditions& wanted, bool is_same_use, std::string& why_not);
    slot* find_holder(const conditions& wanted, const std::string& key, std::int64_t cell);
    slot* add_holder(const slot& plain, const offered_values& values);
    void poll(slot& each);
    static std::string staleness(slot& which, const conditions& wanted, std::int64_t cell);

    std::mutex m_mutex;
    std::list<slot> m_slots;   // The last used first.
    std::list<slot> m_holders; // Likewise, those that hold values.
    std::set<std::string> m_unloadable;
    std::vector<std::string> m_modules;
    exclusions m_for_workers;
    exclusions m_for_ranks;
    std::set<std::string> m_suspects;
    double m_idle_seconds = 300;
    std::string m_why_none = "no template was ready yet";
};

} // namespace xspawn::workers
