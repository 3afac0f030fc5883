#include "jobs/listing.hpp"

#include "base/secrets.hpp"
#include "base/style.hpp"
#include "diagnose/curves.hpp"
#include "jobs/comparison.hpp"
#include "os/network.hpp"

#include <fmt/format.h>

namespace xspawn::jobs {
namespace {

std::string state_text(const outcome& state) {
    const auto text =
        state.state == "failed" ? fmt::format("failed ({})", state.exit_code) : state.state;
    return state.unsaved.empty() ? text : text + ", not all saved";
}

std::string metrics_text(const job& work) {
    constexpr std::size_t most_names = 8;
    auto latest = latest_metrics(work);
    latest.resize(std::min(latest.size(), most_names));
    return diagnose::as_text(latest);
}

// The launcher's variables are not stored, and are likely to be this process's too.
std::vector<std::string> own_secrets() {
    return secrets_in({}, os::own_environment());
}

std::string without_secrets(const std::string& text, const manifest& plan,
                            const std::vector<std::string>& environment_secrets) {
    return masked(masked(text, secrets_in(plan.command, plan.variables)), environment_secrets);
}

} // namespace

diagnose::metric_values latest_metrics(const job& work) {
    return work.read("ranks.json").value("latest", diagnose::metric_values{});
}

table table_of(const std::vector<job>& jobs) {
    constexpr std::size_t longest_title = 60;
    table rows{
        {"ID", "NAME", "STATE", "STARTED", "TIME", "RANKS", "ENGINE", "WHAT", "PARAMS", "METRICS"}};
    const auto environment_secrets = own_secrets();
    const auto params = differing_params(jobs);
    for (const auto& each : jobs) {
        const auto& plan = each.plan();
        const auto state = each.state();
        const auto whole = without_secrets(plan.title, plan, environment_secrets);
        const auto title =
            whole.substr(0, std::min(whole.find('\n'), whole.find(' ', longest_title)));
        const double end = state.state == "running" ? wall_time() : state.ended;
        rows.push_back({plan.id, plan.name, state_text(state), local_time(plan.created, "%F %H:%M"),
                        end > 0 ? duration_text(end - plan.created) : "",
                        std::to_string(plan.world()), plan.engine,
                        title == whole ? title : title + " ...", params.at(rows.size() - 1),
                        metrics_text(each)});
    }
    return rows;
}

json record_of(const job& work) {
    const auto environment_secrets = own_secrets();
    const auto& plan = work.plan();
    const auto state = work.state();
    const auto latest = latest_metrics(work);
    return {{"id", plan.id},
            {"name", plan.name.empty() ? json() : json(plan.name)},
            {"state", state.state},
            {"exit_code", state.state == "running" ? json() : json(state.exit_code)},
            {"created", plan.created},
            {"ended", state.ended > 0 ? json(state.ended) : json()},
            {"title", without_secrets(plan.title, plan, environment_secrets)},
            {"engine", plan.engine},
            {"nprocs", plan.nprocs},
            {"nnodes", plan.nnodes},
            {"folder", work.folder()},
            {"cause", without_secrets(state.headline, plan, environment_secrets)},
            {"params", std::map(plan.params.begin(), plan.params.end())},
            {"metrics", std::map(latest.begin(), latest.end())}};
}

std::vector<relay::worker_row> ranks_of(const job& work, bool only_here) {
    std::vector<relay::worker_row> rows;
    for (const auto& each : work.read("ranks.json").value("ranks", json::array())) {
        const std::string host = each.at("host");
        if (!only_here || (each.at("is_alive") && host.starts_with(os::host_name() + " "))) {
            rows.push_back(each.at("row"));
        }
    }
    return rows;
}

std::string stacks_of(const job& work) {
    std::vector<diagnose::stack_sample> seen;
    for (const auto& row : ranks_of(work, true)) {
        seen.push_back({row.identity.label, row.frames});
    }
    return diagnose::report(seen);
}

std::string timeline_of(const job& work) {
    std::vector<diagnose::track> tracks;
    for (const auto& row : ranks_of(work, false)) {
        tracks.push_back({row.identity.label, {}, row.totals});
    }
    return diagnose::totals_text(tracks);
}

} // namespace xspawn::jobs
