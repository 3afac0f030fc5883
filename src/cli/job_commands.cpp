#include "cli/job_commands.hpp"

#include "jobs/follower.hpp"
#include "jobs/listing.hpp"
#include "os/files.hpp"
#include "os/program.hpp"
#include "relay/console.hpp"

#include <fmt/format.h>

#include <thread>

namespace xspawn::cli {
namespace {

using namespace std::chrono_literals;
using jobs::job;
using jobs::outcome;
constexpr auto pace = 50ms;

outcome await_end(const job& work) {
    while (work.state().state == "running") {
        std::this_thread::sleep_for(pace);
    }
    return work.state();
}

// Until the job has ended, or `goes_on` says no when all so far has been shown.
outcome follow(const installation& own, const job& work, relay::console& to,
               std::optional<int> rank, const std::function<bool(bool)>& goes_on) {
    const auto options = own.options();
    jobs::follower reader(work, to,
                          {.output = {options["labels"] != 0, 0, {}},
                           .rank = rank,
                           .shows_panel = options["panel"] != 0 && work.plan().has_ranks,
                           .shows_progress = options["progress"] != 0});
    while (true) {
        const auto state = reader.advance();
        const bool has_caught_up = state.state == "running";
        if ((!state.state.empty() && !has_caught_up) || !goes_on(has_caught_up)) {
            to.clear();
            to.write(true, state.report);
            return state;
        }
        std::this_thread::sleep_for(has_caught_up ? pace : 0ms);
    }
}

std::vector<job> all_jobs() {
    std::vector<std::string> complaints;
    auto jobs = job::all(complaints);
    for (const auto& text : complaints) {
        fmt::print(stderr, "xspawn: {}\n", text);
    }
    return jobs;
}

// A map's name means all the maps that have it, since each holds results that the next would reuse.
std::vector<job> meant_by(const std::string& name) {
    const auto latest = job::find(name);
    if (!latest.plan().is_map || latest.plan().name != name) {
        return {latest};
    }
    auto found = all_jobs();
    std::erase_if(found,
                  [&](const job& each) { return !each.plan().is_map || each.plan().name != name; });
    return found;
}

} // namespace

int list_jobs(bool as_json) {
    const auto jobs = all_jobs();
    auto records = json::array();
    std::ranges::transform(jobs, std::back_inserter(records), jobs::record_of);
    fmt::print("{}\n", as_json ? records.dump(2, ' ', false, json::error_handler_t::replace)
                       : records.empty() ? "There are no jobs."
                                         : as_text(jobs::table_of(jobs)));
    return 0;
}

int show_logs(const installation& own, const job& work, bool follows, std::optional<int> rank) {
    relay::console out(1, 1); // A log is one text, for a pager or grep.
    os::catch_signals({SIGINT});
    int signal = 0;
    follow(own, work, out, rank, [&](bool has_caught_up) {
        signal = out.is_broken() ? os::sigpipe : os::take_signal();
        return signal == 0 && (follows || !has_caught_up);
    });
    return signal != 0 ? os::exit_code_of(signal) : 0;
}

int wait_for(const job& work) {
    const auto state = await_end(work);
    relay::console().write(true, state.report);
    return state.exit_code;
}

int stop_jobs(const std::vector<std::string>& names, std::optional<double> grace) {
    std::vector<job> jobs;
    for (const auto& name : names) {
        std::ranges::copy(job::find_running(name), std::back_inserter(jobs));
    }
    for (const auto& each : jobs) {
        if (const auto state = each.state().state; state == "running") {
            each.request_stop(grace);
        } else {
            fmt::print(stderr, "xspawn: job {} is not running ({})\n", each.plan().id, state);
        }
    }
    for (const auto& each : jobs) {
        await_end(each);
    }
    return 0;
}

int remove_jobs(const std::vector<std::string>& names, bool all_finished) {
    if (names.empty() != all_finished) {
        throw usage_error("name the jobs to remove, or use --finished");
    }
    auto drafts = all_finished ? jobs::abandoned_drafts("") : std::vector<jobs::fs::path>();
    auto found = all_finished ? all_jobs() : std::vector<job>();
    for (const auto& name : names) {
        try {
            std::ranges::copy(meant_by(name), std::back_inserter(found));
        } catch (const std::exception&) {
            const auto id = (jobs::fs::path(name) / "").parent_path().filename().string();
            const auto left = jobs::abandoned_drafts(id);
            if (id.empty() || left.size() != 1) {
                throw;
            }
            drafts.push_back(left.front());
        }
    }
    for (const auto& each : found) {
        if (!all_finished || each.state().state != "running") {
            each.remove();
            fmt::print("{}\n", each.plan().id);
        }
    }
    for (const auto& folder : drafts) {
        if (!os::remove_folder(folder)) {
            throw std::runtime_error("cannot remove all of " + folder.string());
        }
        fmt::print("{}\n", folder.filename().string());
    }
    return 0;
}

int see_through(const installation& own, const job& work) {
    relay::console out;
    os::catch_signals({SIGINT, SIGTERM, os::sighup});
    int signal = 0;
    const auto state = follow(own, work, out, std::nullopt, [&](bool /*has_caught_up*/) {
        const int latest = out.is_broken() ? os::sigpipe : os::take_signal();
        if (latest != 0 && std::exchange(signal, latest) == 0) {
            work.request_stop();
        } else if (latest == SIGINT) {
            work.request_stop(0);
        }
        return true;
    });
    if (work.plan().name.empty()) {
        work.remove();
    }
    return signal != 0 && state.state == "stopped" ? os::exit_code_of(signal) : state.exit_code;
}

} // namespace xspawn::cli
