#include "cli/run.hpp"

#include "cli/job_commands.hpp"
#include "cli/notebook_file.hpp"
#include "jobs/engine.hpp"
#include "os/files.hpp"
#include "os/program.hpp"
#include "ranks/placement.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace xspawn::cli {
namespace {

int count_ranks(const installation& own, const run_request& request) {
    const auto& text = request.nprocs;
    if (text == "gpu") {
        return ranks::count_gpus(own.job_program, own.python, request.plan.variables);
    }
    const bool is_number = text.size() < 7 && text.find_first_not_of("0123456789") == text.npos;
    const int count = text.empty() ? 1 : is_number ? std::stoi(text) : 0;
    if (count < 1) {
        throw usage_error("--nprocs must be a positive number or gpu, not '" + text + "'");
    }
    if (const auto most = own.options()["max_workers"];
        count > most && request.plan.engine != "slurm") {
        throw usage_error(
            fmt::format("--nprocs is {}, above the option max_workers, which is {}", count, most));
    }
    return count;
}

// A notebook with no entry is one process, and its job is this command over again.
void check_and_wrap_notebook(const installation& own, run_request& request) {
    auto& plan = request.plan;
    if (!request.nprocs.empty() || plan.engine != "local" || plan.nnodes > 1) {
        throw usage_error(
            "a notebook's cells run once. Name the function for the ranks: --entry FN");
    }
    read_notebook(own, plan.command.front());
    auto line = own.command();
    line.insert(line.end(), {"run", fs::absolute(plan.command.front()).string()});
    if (!request.output.empty()) {
        line.push_back("--output=" + request.output);
    }
    if (plan.timeout > 0) {
        constexpr double to_say_where = 30;
        line.push_back(fmt::format("--timeout={}", plan.timeout));
        plan.timeout += to_say_where;
    }
    line.emplace_back("--");
    line.insert(line.end(), plan.command.begin() + 1, plan.command.end());
    plan.kind = "command";
    plan.command = std::move(line);
}

void check_script(const std::string& file) {
    if (!fs::is_regular_file(file)) {
        throw std::runtime_error(file + (fs::exists(file) ? " is not a file" : " does not exist") +
                                 ". To run a command, put -- before it.");
    }
    const auto start = os::read_part(file, 0, 100);
    const auto first_line = start.substr(0, start.find('\n'));
    if (file.ends_with(".sh") || start.starts_with("\177ELF") ||
        (first_line.starts_with("#!") && first_line.ends_with("sh"))) {
        throw usage_error(fmt::format("{0} is no Python script; write: xspawn run -- {0}", file));
    }
}

// A queued or restarted job is to run the script and its local modules as they are now.
void keep_code(const installation& own, const jobs::manifest& plan, const fs::path& folder) {
    const auto [code, text] = os::run_briefly(
        {own.python, "-P", "-c", "from xspawn._programs import fix_script; fix_script.main()",
         folder.string(), plan.kind, plan.command.front()},
        std::chrono::minutes(5), plan.variables);
    if (code != 0) {
        throw std::runtime_error(text.substr(0, text.find_last_not_of('\n') + 1));
    }
}

} // namespace

int run(const installation& own, run_request request) {
    auto& plan = request.plan;
    const auto options = own.options();
    plan.nprocs = count_ranks(own, request);
    plan.title = fmt::format("{}", fmt::join(plan.command, " "));
    plan.python = own.python;
    plan.hang_after = static_cast<double>(options["hang_after"]);
    plan.lost_after = static_cast<double>(options["lost_after"]);
    if (plan.kind == "notebook") {
        const bool is_plain = !request.detach && plan.name.empty() && plan.max_restarts == 0 &&
                              request.nprocs.empty() && plan.engine == "local" && plan.nnodes == 1;
        if (!request.entry.empty() || is_plain) {
            return run_notebook(own, request);
        }
    }
    jobs::require_jobs();
    if (plan.kind == "notebook") {
        check_and_wrap_notebook(own, request);
    } else if (!request.entry.empty() || !request.output.empty()) {
        throw usage_error("--entry and --output are for notebooks");
    } else if (plan.kind == "script") {
        check_script(plan.command.front());
    }
    plan.has_ranks = plan.kind != "command" || !request.nprocs.empty() || plan.nnodes > 1;
    jobs::draft folder;
    if (plan.kind != "command") {
        keep_code(own, plan, folder.folder());
    }
    const auto work = folder.start(plan, own.job_program, request.detach);
    if (!request.detach) {
        return see_through(own, work);
    }
    fmt::print("{}\n", work.plan().id);
    if (os::terminal_width(2) > 0) {
        fmt::print(stderr, "Follow it with: xspawn logs -f {}\n", work.plan().id);
    }
    return 0;
}

} // namespace xspawn::cli
