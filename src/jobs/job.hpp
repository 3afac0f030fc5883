// A job: a private folder in the user's state directory. Version 1 holds
//
//   manifest.json   what to run; see `manifest`. Its "version" is that of the whole folder.
//   xspawn_*/       for a function: the extracted module, with its values
//   source.py       the code of the function or script, for reading
//   modules/, surroundings.json   its local modules and packages; see xspawn/_ranks/fixed.py
//   definitions/    for a run without such a module: the classes in its results
//   journal         see journal.hpp
//   results/N       what rank N returned or raised; see xspawn/_ranks/results.py
//   items/          for a map: its results; see item_store.hpp
//   recipe.json     for a named map: what its function reached; see xspawn/_maps/recipe.py
//   uses/           for a named map: what else its workers used; see xspawn/_maps/uses.py
//   outcome.json    how it ended; see `outcome`. While the job runs, outcome.room keeps its space.
//   lock            held by the supervisor. A job with no outcome and no holder is lost.
//   engine.log      what the engine itself wrote
//   ranks.json      the panel, bars, places and latest metrics, as of about a second ago
//   contact.json    how agents reach the supervisor, with its secrets; only while it runs
//   stop            asks the supervisor to stop the job; it may hold a grace in seconds
//   peeks/          questions to the running ranks, and their answers; see peeks.hpp
//
// Older folders lack some of these. A folder without a manifest is a draft.
#pragma once

#include "jobs/journal.hpp"
#include "os/process.hpp"
#include "ranks/attempt.hpp"

#include <filesystem>

namespace xspawn::jobs {

namespace fs = std::filesystem;
using ranks::outcome;

struct manifest {
    int version = 1;
    std::string id;
    double created = 0;
    std::string title;
    std::string kind;                 // "function", "script", "module" or "command"
    std::vector<std::string> command; // The extracted module's name, or what to run and arguments.
    std::string directory;
    os::environment variables; // On top of the launcher's, which are not stored.
    std::string python;
    std::vector<std::string> search_path;
    std::string engine = "local";
    std::vector<std::string> engine_args;
    int nprocs = 1; // On each host.
    int nnodes = 1;
    bool has_ranks = true; // A plain command gets none of torchrun's variables.
    int max_restarts = 0;
    double timeout = 0;
    double hang_after = 30;
    double lost_after = 60;
    std::string address;
    std::string rdzv_endpoint;
    std::string rdzv_backend = "c10d";
    bool batch = false;
    std::string name;
    double grace = 0;
    bool in_background = false; // It ends with its launcher, but its folder stays.
    bool is_map = false;        // Its results are those of its items, and not of its ranks.
    // Names with their values; see xspawn/_ranks/parameters.py.
    std::vector<std::pair<std::string, json>> params;

    int world() const { return nprocs * nnodes; }
    // What a cell calls it. Empty for a run that the cell waits for, unless it has a name.
    std::string label() const { return name.empty() && in_background ? id : name; }
};
// Fields that a later release adds take their defaults in older folders.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(manifest, version, id, created, title, kind,
                                                command, directory, variables, python, search_path,
                                                engine, engine_args, nprocs, nnodes, has_ranks,
                                                max_restarts, timeout, hang_after, lost_after,
                                                address, rdzv_endpoint, rdzv_backend, batch, name,
                                                grace, in_background, is_map, params)

fs::path jobs_folder();
// For ranks.json. `hosts` are by rank.
json overview_of(const ranks::progress& seen, const std::vector<ranks::progress::sample>& samples,
                 const std::vector<std::string>& hosts);

class job {
public:
    // Throws, with the reason, unless it is a job's folder that this version can read.
    explicit job(fs::path folder);
    // By its id, its name (the latest so named), the start of its id, or the path of its folder.
    static job find(const std::string& name);
    // The same, but a name gives all running jobs of that name, if there are any.
    static std::vector<job> find_running(const std::string& name);
    // The oldest first. What is wrong with the others goes to `complaints`.
    static std::vector<job> all(std::vector<std::string>& complaints);

    const fs::path& folder() const { return m_folder; }
    const manifest& plan() const { return m_plan; }
    // Besides an outcome's, its state may be "removed".
    outcome state() const;
    bool is_removed() const;
    fs::path result_of(int rank) const;
    // Empty if it has no such file.
    json read(const char* name) const;
    void write(const char* name, const json& content) const;

    // It works on a full disk too, and does not throw.
    void write_outcome(outcome ended) const;

    // Without a `grace`, that of its plan.
    void request_stop(std::optional<double> grace = {}) const;
    std::optional<double> asked_grace() const;
    // Throws if it runs.
    void remove() const;

private:
    fs::path m_folder;
    manifest m_plan;
};

// The drafts that launchers have left when they were killed, whose ids start like this.
std::vector<fs::path> abandoned_drafts(const std::string& start);

// A new job's folder, which goes again unless the job is started.
class draft {
public:
    // It is among the listed jobs, unless it has another `parent`.
    explicit draft(fs::path parent = {});
    draft(const draft&) = delete;
    draft& operator=(const draft&) = delete;
    ~draft();

    const fs::path& folder() const { return m_folder; }
    // `program` is xspawn-job. A job that is not `detached` ends with this process.
    job start(manifest plan, const fs::path& program, bool detached);
    // For a job that this process runs itself, for as long as it holds the `lock`.
    job keep(manifest plan, os::descriptor& lock);

private:
    void write_plan(manifest plan, json::error_handler_t on_invalid_text);

    fs::path m_folder;
    os::descriptor m_lock;
};

} // namespace xspawn::jobs
