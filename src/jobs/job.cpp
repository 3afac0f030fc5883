#include "jobs/job.hpp"

#include "base/digest.hpp"
#include "jobs/engine.hpp"
#include "os/files.hpp"
#include "os/platform.hpp"
#include "os/program.hpp"
#include "workers/sweep.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <thread>

namespace xspawn::jobs {
namespace {

constexpr const char* manifest_file = "manifest.json";
constexpr const char* outcome_file = "outcome.json";
constexpr const char* room_file = "outcome.room";
constexpr std::size_t room_for_outcome = 4096;
constexpr std::size_t id_length = 8;
constexpr int exit_code_of_lost = 125;

outcome without_outcome(const char* state, const std::string& headline) {
    return {state, exit_code_of_lost, 0, headline, headline + "\n"};
}

std::vector<fs::path> job_folders() {
    std::vector<fs::path> found;
    std::error_code missing;
    for (const auto& each : fs::directory_iterator(jobs_folder(), missing)) {
        if (fs::exists(each.path() / manifest_file, missing)) {
            found.push_back(each.path());
        }
    }
    return found;
}

} // namespace

fs::path jobs_folder() {
    auto variables = os::own_environment();
    if (const auto& chosen = variables["XSPAWN_STATE_DIR"]; !chosen.empty()) {
        return fs::absolute(chosen) / "jobs";
    }
    if (const fs::path state = variables["XDG_STATE_HOME"]; state.is_absolute()) {
        return state / "xspawn/jobs";
    }
    const auto& home = variables[os::this_platform.home_variable];
    if (home.empty()) {
        throw std::runtime_error("there is no place for jobs: set HOME or XSPAWN_STATE_DIR");
    }
    return (fs::path(home) / ".local/state/xspawn/jobs").make_preferred();
}

json overview_of(const ranks::progress& seen, const std::vector<ranks::progress::sample>& samples,
                 const std::vector<std::string>& hosts) {
    constexpr std::size_t most = 256;
    auto rows = json::array();
    for (std::size_t at = 0; at < std::min(samples.size(), most); ++at) {
        auto row = samples[at].row;
        row.identity.label = samples[at].label;
        rows.push_back(
            {{"host", hosts.at(at)}, {"is_alive", samples[at].ending.empty()}, {"row", row}});
    }
    return {{"summary", seen.summary()}, {"ranks", rows}};
}

job::job(fs::path folder) : m_folder(std::move(folder)) {
    const auto fields = read(manifest_file);
    if (!fields.contains("version")) {
        throw std::runtime_error((m_folder / manifest_file).string() + " is missing or damaged");
    }
    if (fields["version"] != m_plan.version) {
        throw std::runtime_error(
            fmt::format("{} was written by a later xspawn (format {}); upgrade xspawn",
                        m_folder.string(), fields["version"].dump()));
    }
    m_plan = fields.get<manifest>();
}

job job::find(const std::string& name) {
    if (fs::path(name).has_parent_path() || name == ".") {
        return job(fs::weakly_canonical(fs::absolute(name)));
    }
    if (std::error_code ignored;
        !name.empty() && !fs::exists(jobs_folder() / name / manifest_file, ignored)) {
        std::vector<std::string> complaints;
        const auto jobs = all(complaints);
        const auto named = std::find_if(jobs.rbegin(), jobs.rend(),
                                        [&](const job& each) { return each.plan().name == name; });
        if (named != jobs.rend()) {
            return *named;
        }
    }
    auto found = job_folders();
    std::erase_if(found, [&](const auto& folder) {
        return name.empty() || !folder.filename().string().starts_with(name);
    });
    if (std::error_code ignored;
        found.empty() && fs::exists(fs::path(name) / manifest_file, ignored)) {
        return job(fs::absolute(name));
    }
    if (found.size() != 1) {
        throw std::invalid_argument(
            fmt::format("there {} '{}' in {}; `xspawn jobs` lists them",
                        found.empty() ? "is no job" : "are several jobs that start with", name,
                        jobs_folder().string()));
    }
    return job(found.front());
}

std::vector<job> job::find_running(const std::string& name) {
    const auto latest = find(name);
    std::vector<std::string> complaints;
    auto found = latest.plan().name == name ? all(complaints) : std::vector<job>();
    std::erase_if(found, [&](const job& each) {
        return each.plan().name != name || each.state().state != "running";
    });
    return found.empty() ? std::vector{latest} : found;
}

std::vector<job> job::all(std::vector<std::string>& complaints) {
    std::vector<job> jobs;
    for (const auto& folder : job_folders()) {
        try {
            jobs.emplace_back(folder);
        } catch (const std::exception& error) {
            complaints.emplace_back(error.what());
        }
    }
    std::ranges::sort(jobs, {}, [](const job& each) { return each.plan().created; });
    return jobs;
}

json job::read(const char* name) const {
    auto content = json::parse(os::read_file(m_folder / name), nullptr, false);
    return content.is_object() ? content : json::object();
}

void job::write(const char* name, const json& content) const {
    os::replace_file(m_folder / name, to_text(content));
}

outcome job::state() const {
    // In this order: the supervisor writes the outcome before it lets go of the lock.
    const bool is_held = os::is_locked(m_folder / "lock");
    const auto* writer = m_plan.in_background ? "kernel" : "supervisor";
    if (const auto stored = read(outcome_file); !stored.empty()) {
        auto ended = stored.get<outcome>();
        if (!ended.unsaved.empty()) {
            ended.report += fmt::format(
                "xspawn: the disk was full, and job {} could not save {}. The process that ran it "
                "holds them while it lives, and saves them once there is room in {}.\n",
                m_plan.id, ended.unsaved, m_folder.parent_path().string());
        }
        return ended;
    }
    if (is_held) {
        return {"running"};
    }
    if (is_removed()) {
        return without_outcome("removed", fmt::format("job {} has been removed", m_plan.id));
    }
    if (std::error_code ignored; fs::exists(m_folder / outcome_file, ignored)) {
        return without_outcome("lost", fmt::format("job {} has ended, but the disk was too full "
                                                   "to record how",
                                                   m_plan.id));
    }
    return without_outcome("lost", fmt::format("job {} is lost: its {} was killed, or its host "
                                               "went down, before the job had ended",
                                               m_plan.id, writer));
}

bool job::is_removed() const {
    std::error_code unknown;
    return !fs::exists(m_folder / manifest_file, unknown) && !unknown;
}

fs::path job::result_of(int rank) const {
    return m_folder / "results" / std::to_string(rank);
}

void job::write_outcome(outcome ended) const {
    std::error_code ignored;
    try {
        write(outcome_file, ended);
        fs::remove(m_folder / room_file, ignored);
        return;
    } catch (const std::system_error&) {
        ended.unsaved = ended.unsaved.empty() ? "its whole report" : ended.unsaved;
    }
    // Bytes that replace others need no room, unless the file system copies on write.
    while (to_text(ended).size() > room_for_outcome && !ended.report.empty()) {
        ended.report.resize(ended.report.size() / 2);
        ended.headline.resize(std::min(ended.headline.size(), ended.report.size()));
    }
    std::fstream(m_folder / room_file, std::ios::in | std::ios::out | std::ios::binary)
        << to_text(ended);
    fs::rename(m_folder / room_file, m_folder / outcome_file, ignored);
}

void job::request_stop(std::optional<double> grace) const {
    try {
        os::replace_file(m_folder / "stop", grace ? std::to_string(*grace) : "");
    } catch (const std::system_error&) {
        os::open_to_append(m_folder / "stop"); // A full disk still has room for an empty file.
    }
}

std::optional<double> job::asked_grace() const {
    if (std::error_code ignored; !fs::exists(m_folder / "stop", ignored)) {
        return std::nullopt;
    }
    const auto given = json::parse(os::read_file(m_folder / "stop"), nullptr, false);
    return given.is_number() ? given.get<double>() : m_plan.grace;
}

void job::remove() const {
    if (state().state == "running") {
        throw std::runtime_error(
            fmt::format("job {0} is running; end it first, with `xspawn stop {0}`", m_plan.id));
    }
    fs::remove(m_folder / manifest_file); // First, so that nobody takes the rest for a lost job.
    if (!os::remove_folder(m_folder)) {
        throw std::runtime_error("cannot remove all of " + m_folder.string());
    }
}

std::vector<fs::path> abandoned_drafts(const std::string& start) {
    std::vector<fs::path> found;
    std::error_code missing;
    for (const auto& each : fs::directory_iterator(jobs_folder(), missing)) {
        const auto id = each.path().filename().string();
        const bool is_id =
            id.size() == id_length && id.find_first_not_of("0123456789abcdef") == id.npos;
        if (is_id && id.starts_with(start) && each.is_directory(missing) &&
            !os::is_locked(each.path() / "lock") &&
            !fs::exists(each.path() / manifest_file, missing)) {
            found.push_back(each.path());
        }
    }
    return found;
}

draft::draft(fs::path parent) {
    parent = parent.empty() ? jobs_folder() : parent;
    fs::create_directories(parent.parent_path());
    os::make_private_folder(parent);
    while (m_folder.empty() || !os::make_private_folder(m_folder)) {
        m_folder = parent / random_id().substr(0, id_length);
    }
    m_lock = os::lock_file(m_folder / "lock");
}

draft::~draft() {
    if (m_lock) {
        m_lock.close();
        os::remove_folder(m_folder);
    }
}

void draft::write_plan(manifest plan, json::error_handler_t on_invalid_text) {
    plan.id = m_folder.filename().string();
    plan.created = wall_time();
    plan.directory = fs::current_path().string();
    check_plan(plan);
    os::replace_file(m_folder / room_file, std::string(room_for_outcome, ' '));
    try {
        os::replace_file(m_folder / manifest_file, json(plan).dump(1, ' ', false, on_invalid_text));
    } catch (const json::exception&) {
        throw std::invalid_argument("a job's arguments, folder and variables must be valid UTF-8");
    }
}

job draft::keep(manifest plan, os::descriptor& lock) {
    write_plan(std::move(plan), json::error_handler_t::replace); // Nothing is started from it.
    lock = std::move(m_lock);
    return job(m_folder);
}

job draft::start(manifest plan, const fs::path& program, bool detached) {
    using namespace std::chrono_literals;
    require_jobs();
    write_plan(std::move(plan), json::error_handler_t::strict);
    const auto null = os::open_null();
    const auto log = os::open_to_append(m_folder / "engine.log");
    auto variables = os::own_environment();
    variables.erase(session_variable); // Or that session's end would be the job's.
    os::child first({{program.string(), "supervise", m_folder.string(),
                      std::to_string(detached ? 0 : os::own_pid())},
                     variables,
                     {null.get(), log.get(), log.get(), m_lock.get()}});
    while (!first.exit_code()) {
        std::this_thread::sleep_for(1ms);
    }
    if (first.exit_code() != 0) {
        throw std::runtime_error("the job's supervisor did not start: " +
                                 os::read_file(m_folder / "engine.log"));
    }
    m_lock.close();
    return job(m_folder);
}

} // namespace xspawn::jobs
