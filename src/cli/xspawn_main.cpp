// The xspawn command: its options and help. See docs/command.md.

#include "cli/checks.hpp"
#include "cli/doctor.hpp"
#include "cli/job_commands.hpp"
#include "cli/kernelspec.hpp"
#include "cli/run.hpp"
#include "jobs/engine_run.hpp"
#include "relay/console.hpp"

#include <CLI/CLI.hpp>

namespace {

using namespace xspawn;
using words = std::vector<std::string>;

constexpr const char* run_examples = R"(Forms:
  xspawn run [OPTIONS] NOTEBOOK.ipynb [OPTIONS] [-- ARGS...]   run its cells, in its folder
  xspawn run [OPTIONS] SCRIPT.py [ARGS...]                     run it as ranks, as torchrun would
  xspawn run [OPTIONS] -- COMMAND...                           run any command as a job

Examples:
  xspawn run report.ipynb --output done.ipynb
  xspawn run train.ipynb --entry train --nprocs 2
  xspawn run --nprocs gpu --detach train.py --epochs 90
  xspawn run --detach -- ./my_train.sh)";

bool is_notebook(const std::string& file) {
    return CLI::detail::to_lower(file).ends_with(".ipynb");
}

struct run_options {
    cli::run_request request;
    words variables;
    bool is_module = false;
};

CLI::App* add_run(CLI::App& app, run_options& into) {
    auto& plan = into.request.plan;
    auto* run = app.add_subcommand("run", "Run a notebook, a script or a command");
    run->usage("xspawn run [OPTIONS] FILE [ARGS...] | -- COMMAND...")->footer(run_examples);
    run->add_option("-n,--nprocs,--nproc-per-node", into.request.nprocs,
                    "Ranks on each host, or gpu for one for each device")
        ->type_name("N");
    run->add_option("--entry", into.request.entry,
                    "After a notebook's cells, launch this function with ARGS")
        ->type_name("FN");
    run->add_option("-o,--output", into.request.output, "Save the executed notebook here")
        ->type_name("FILE");
    run->add_flag("-d,--detach", into.request.detach, "Print the job's id and leave it running");
    run->add_flag("-m,--module", into.is_module, "FILE is a module, as for python -m");
    run->add_option("--env", into.variables, "Set a variable; may be repeated")
        ->type_name("NAME=VALUE")
        ->allow_extra_args(false);
    run->add_option("--timeout", plan.timeout, "End it after so long")
        ->type_name("SECONDS")
        ->check(CLI::PositiveNumber.description(""));
    run->add_option("--grace", plan.grace,
                    "At a stop, the ranks' time to see xspawn.stopping() and return")
        ->type_name("SECONDS")
        ->check(CLI::NonNegativeNumber.description(""));
    run->add_option("--name", plan.name, "To find the job by")->type_name("NAME");
    run->add_option("--max-restarts", plan.max_restarts, "Start all ranks again after a failure")
        ->type_name("N")
        ->check(CLI::Range(0, 1'000'000).description(""));
    const auto* hosts = "Engines and hosts";
    run->add_option("--engine", plan.engine, "Who starts the ranks")
        ->check(CLI::IsMember(jobs::engine_names()))
        ->group(hosts);
    run->add_option("--engine-arg", plan.engine_args,
                    "One word for the engine: --engine-arg=--partition=gpu")
        ->type_name("WORD")
        ->allow_extra_args(false)
        ->group(hosts);
    run->add_option("--nnodes", plan.nnodes, "Hosts")
        ->type_name("N")
        ->check(CLI::Range(1, 2000).description(""))
        ->group(hosts);
    run->add_option("--address", plan.address, "Where other hosts reach this one")
        ->type_name("HOST")
        ->group(hosts);
    run->add_option("--rdzv-endpoint", plan.rdzv_endpoint, "For torchrun")
        ->type_name("HOST:PORT")
        ->group(hosts);
    run->add_option("--rdzv-backend", plan.rdzv_backend, "For torchrun; c10d by default")
        ->type_name("NAME")
        ->group(hosts);
    run->add_flag("--batch", plan.batch, "Submit to Slurm with sbatch")->group(hosts);
    return run;
}

// Moves what is to be run out of `line`. All after a script or command is its own, whatever it
// looks like; a notebook may be followed by more of our options.
void take_target(const CLI::App& run, words& line, jobs::manifest& plan) {
    words ours{line.front()};
    auto at = line.begin() + 1;
    for (; at != line.end() && *at != "--" && (plan.kind.empty() || plan.kind == "notebook");
         ++at) {
        if (at->size() > 1 && at->starts_with('-')) {
            ours.push_back(*at);
            const auto* option = run.get_option_no_throw(*at);
            if (option != nullptr && option->get_items_expected_min() > 0 && at + 1 != line.end()) {
                ours.back() += (at->starts_with("--") ? "=" : "") + *(at + 1);
                ++at;
            }
        } else {
            plan.kind = !plan.kind.empty() || is_notebook(*at) ? "notebook" : "script";
            plan.command.push_back(*at);
        }
    }
    if (at != line.end() && plan.kind != "script") {
        plan.kind = plan.kind.empty() ? "command" : plan.kind;
        ++at;
    }
    plan.command.insert(plan.command.end(), at, line.end());
    line = std::move(ours);
}

int run(const cli::installation& own, run_options given) {
    auto& plan = given.request.plan;
    if (plan.command.empty()) {
        throw cli::usage_error(
            "run needs a notebook, a script, or -- and a command; see `xspawn run --help`");
    }
    for (const auto& text : given.variables) {
        const auto at = text.find('=');
        if (at == 0 || at == text.npos) {
            throw cli::usage_error("--env takes NAME=VALUE, not '" + text + "'");
        }
        plan.variables[text.substr(0, at)] = text.substr(at + 1);
    }
    plan.kind = given.is_module && plan.kind == "script" ? "module" : plan.kind;
    return cli::run(own, std::move(given.request));
}

int dispatch(const cli::installation& own, words line) {
    CLI::App app(
        "Runs notebooks, scripts and commands as ranks, or as jobs that outlive the terminal.",
        "xspawn");
    app.get_formatter()->enable_footer_formatting(false);
    app.set_version_flag("--version", "xspawn " XSPAWN_VERSION);
    int code = 0;
    run_options given;
    auto* running = add_run(app, given)->callback([&] { code = run(own, given); });

    std::string notebook;
    auto* exporting = app.add_subcommand(
        "export", "Run a notebook's cells, and write one of its functions as a script");
    exporting->add_option("NOTEBOOK", notebook)->required()->type_name("");
    exporting->add_option("--entry", given.request.entry, "The function")
        ->required()
        ->type_name("FN");
    exporting->add_option("-o,--output", given.request.script, "FN.py by default")
        ->type_name("FILE");
    exporting->add_flag("--overwrite", given.request.overwrites, "Even a file that was edited");
    exporting->add_flag("--check,!--no-check", given.request.checks,
                        "Keep statements that give their value again, or save every value");
    exporting->callback([&] {
        auto& request = given.request;
        request.plan.kind = "notebook";
        request.plan.command = {notebook};
        request.script = request.script.empty() ? request.entry + ".py" : request.script;
        code = cli::run_notebook(own, request);
    });

    bool flag = false;
    words ids;
    const auto add = [&](const char* name, const char* help, int most_ids,
                         const std::function<int()>& action) {
        auto* command =
            app.add_subcommand(name, help)->callback([&code, action] { code = action(); });
        if (most_ids != 0) {
            command->add_option("ID", ids, "A job's id, the start of one, its name or its folder")
                ->expected(1, most_ids)
                ->type_name("")
                ->required(std::string_view(name) != "rm");
        }
        return command;
    };
    const auto chosen = [&] { return jobs::job::find(ids.at(0)); };
    add("jobs", "List the jobs", 0, [&] {
        return cli::list_jobs(flag);
    })->add_flag("--json", flag, "As JSON");

    std::optional<int> rank;
    auto* logs = add("logs", "Show a job's output", 1,
                     [&] { return cli::show_logs(own, chosen(), flag, rank); });
    logs->add_flag("-f,--follow", flag, "Go on until the job ends");
    logs->add_option("--rank", rank, "Only this rank's")->type_name("R");

    add("wait", "Wait for a job, and exit as it did", 1, [&] { return cli::wait_for(chosen()); });
    std::optional<double> grace;
    add("stop", "End jobs", -1, [&] { return cli::stop_jobs(ids, grace); })
        ->add_option("--grace", grace, "Instead of the launch's; 0 ends them at once")
        ->type_name("SECONDS")
        ->check(CLI::NonNegativeNumber.description(""));
    add("rm", "Remove jobs that have ended, with their output and results", -1, [&] {
        return cli::remove_jobs(ids, flag);
    })->add_flag("--finished", flag, "All that are not running");

    std::string address;
    int node_rank = 1;
    auto* join = add("join", "Add this host to a job of several hosts", 1, [&] {
        return jobs::join_job(chosen(), own.job_program, own.python, address, node_rank);
    });
    join->add_option("--address", address, "Where other hosts reach this one")->type_name("HOST");
    join->add_option("--node-rank", node_rank, "For MindSpore and a static rendezvous")
        ->type_name("N");

    std::string name = "xspawn";
    std::string prefix;
    auto* offer = add("register", "Offer this environment's kernel to any Jupyter of yours", 0,
                      [&] { return cli::register_kernel(own, name, prefix); });
    offer->add_option("--name", name, "Shown as \"Python (NAME)\"")->type_name("NAME");
    offer->add_option("--prefix", prefix, "Only to the Jupyter of this environment")
        ->type_name("FOLDER");

    add("doctor", "Check the installation and this host, and try workers in a kernel", 0, [&] {
        return flag ? cli::run_checks(own, "gpu_check.txt") : cli::doctor(own);
    })->add_flag("--gpu", flag, "Instead, try pools, launches and tensors on the GPUs");
    app.require_subcommand(0, 1);

    if (line.empty()) {
        std::cerr << app.help();
        return cli::exit_code_of_usage;
    }
    if (line.front() == "run") {
        take_target(*running, line, given.request.plan);
    }
    try {
        std::ranges::reverse(line);
        app.parse(line);
    } catch (const CLI::ParseError& error) {
        return app.exit(error) == 0 ? 0 : cli::exit_code_of_usage;
    }
    return code;
}

} // namespace

int main(int argc, char** argv) try {
    os::ignore_signal(os::sigpipe);
    const auto line = os::own_arguments(argc, argv);
    if (line.size() < 3 || !std::filesystem::is_directory(line[2])) {
        throw cli::usage_error("run this as `xspawn` or `python -m xspawn`");
    }
    return dispatch({line[0], line[1], line[2]}, {line.begin() + 3, line.end()});
} catch (const std::exception& error) {
    relay::console().write(true, std::string("xspawn: ") + error.what() + "\n");
    return dynamic_cast<const cli::usage_error*>(&error) != nullptr ? cli::exit_code_of_usage : 1;
}
