// Starts an owner's workers: from a template if one is ready and provably fresh, and otherwise
// cold. Thread-safe. Templates fork workers where they can, and elsewhere each becomes one.
//
// A new interpreter runs `conditions::command` with "worker" or "template" appended, and finds its
// socket at descriptor 3.
#pragma once

#include "workers/warm_template.hpp"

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

struct template_limits {
    double idle_seconds = 300;
    std::size_t bytes = 0; // Of all that do not fork. 0 is no limit.
};

class starter {
public:
    // The sort that this system can have.
    static std::unique_ptr<starter> make();
    virtual ~starter() = default;

    // `why_cold`, if given, rules a template out. `cell` bounds how often files are checked.
    started_worker start(const conditions& wanted, int out, int err, std::string why_cold,
                         std::int64_t cell, const offered_values& values = {});
    // Lets a template fork while the caller packs what a worker needs. A `start` that suits takes
    // that fork, and `call_off_forks` must follow in any case.
    virtual void begin_fork(const conditions& /*wanted*/) {}
    virtual void call_off_forks() {}
    // Sees to it, in the background, that a template for `wanted` has these modules.
    void warm(const conditions& wanted, const std::vector<std::string>& modules,
              template_limits limits);
    // Whether a template for `wanted` is on its way that has a package which the serving one lacks.
    virtual bool is_worth_awaiting(const conditions& wanted,
                                   const std::set<std::string>& packages) = 0;
    // Ends the templates that hold any other values.
    virtual void keep_values(const std::set<std::string>& /*keys*/) {}
    // Takes over the template that a worker forked at birth.
    virtual void adopt(std::unique_ptr<warm_template> /*forked*/) {}
    virtual void release() = 0;
    // {"templates": [{"pid", "ready", "has_values", "cpu_seconds", "memory"}],
    //  "left_out": {MODULE: WHY}}
    json describe();

protected:
    struct request {
        const conditions& wanted;
        int out;
        int err;
        std::int64_t cell;
        const offered_values& values;
    };

    // These are called with the lock held, and `poll` before each of the others.
    // Collects templates that have exited, and replaces those that met an unsafe import.
    virtual void poll() = 0;
    // Only `why_cold` is set if it cannot.
    virtual started_worker start_warm(const request& asked) = 0;
    virtual void prepare_for(const conditions& wanted) = 0;
    virtual json list_templates() const = 0;

    static std::unique_ptr<warm_template> new_template(const conditions& wanted);
    static started_worker start_from(warm_template& source, const request& asked,
                                     const warm_template::side_work& meanwhile = {});
    // Why this template, made for `made_for`, will not do. It need not have reported yet.
    static std::string mismatch_of(const warm_template* source, const conditions& made_for,
                                   const conditions& wanted);
    static json row_of(const warm_template& one, bool is_ready, bool has_values);
    // What a template is to import, beyond what `present` (which may be null) has.
    std::vector<std::string> missing(const conditions& wanted, const warm_template* present);
    // Whether a template for ranks has all that one for plain workers would have.
    bool can_share_template() const;
    // Whether an import has ended it, so that another is worth trying.
    bool note_end(const conditions& wanted, const warm_template& ended);

    std::mutex m_mutex;
    template_limits m_limits;
    std::string m_why_none = "no template was ready yet";

private:
    struct exclusions {
        std::map<std::string, std::string> left_out;
        std::set<std::string> untried; // Left out too, but not with their submodules.
    };

    exclusions& exclusions_of(const conditions& wanted) {
        return wanted.varying.empty() ? m_for_workers : m_for_ranks;
    }
    void leave_out(exclusions& from, const std::string& unsafe_module, const std::string& why);

    std::vector<std::string> m_modules;
    exclusions m_for_workers;
    exclusions m_for_ranks;
    std::set<std::string> m_suspects;
};

} // namespace xspawn::workers
