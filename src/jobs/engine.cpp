#include "jobs/engine.hpp"

#include "base/options.hpp"
#include "os/files.hpp"
#include "os/platform.hpp"
#include "os/program.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

namespace xspawn::jobs {
namespace {

using namespace std::chrono_literals;
using std::to_string;
using words = std::vector<std::string>;

constexpr const char* rank_variable = "XSPAWN_RANK";

words operator+(words first, const words& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

int number_in(const std::string& text) {
    return static_cast<int>(std::strtol(text.c_str(), nullptr, 10));
}

// That of the Python environment comes first: it is the one that its mpi4py was built for.
std::string tool(const manifest& plan, const std::string& name, const char* cure) {
    const auto variables = variables_for(plan);
    auto path = os::find_program((fs::path(plan.python).parent_path() / name).string(), variables);
    if (plan.variables.contains("PATH") || path.empty()) {
        path = os::find_program(name, variables);
    }
    if (path.empty()) {
        throw std::runtime_error(fmt::format("the {} engine needs `{}`, which is not on PATH. {}",
                                             plan.engine, name, cure));
    }
    return path;
}

bool has_argument(const manifest& plan, const char* part) {
    return std::ranges::any_of(plan.engine_args, [&](const std::string& word) {
        return word.starts_with('-') && word.find(part) != word.npos;
    });
}

class local : public engine {
public:
    void check(const manifest& plan) const override {
        if (plan.nnodes > 1 || !plan.engine_args.empty()) {
            throw std::invalid_argument("the local engine has one host and takes no arguments; "
                                        "choose the engine torchrun, mpi or slurm");
        }
    }

    std::vector<invocation> start(const host_plan& at) const override {
        std::vector<invocation> agents;
        for (int local_rank = 0; local_rank < at.plan.nprocs; ++local_rank) {
            const int rank = (at.node_rank * at.plan.nprocs) + local_rank;
            agents.push_back({at.agent(), {{rank_variable, to_string(rank)}}});
        }
        return agents;
    }

    rank_position position_of(const manifest& plan, os::environment variables) const override {
        return {number_in(variables[rank_variable]), plan.world()};
    }
};

// MindSpore's dynamic cluster, as msrun starts it: the scheduler runs the same code as the workers.
class mindspore final : public local {
public:
    void check(const manifest& plan) const override {
        if (!plan.engine_args.empty()) {
            throw std::invalid_argument("the mindspore engine takes no arguments; set variables");
        }
    }

    std::vector<invocation> start(const host_plan& at) const override {
        const auto world = to_string(at.plan.world());
        auto agents = local::start(at);
        for (int device = 0; auto& each : agents) {
            const auto rank = each.variables[rank_variable];
            each.variables.insert({{"MS_ROLE", "MS_WORKER"},
                                   {"MS_NODE_ID", rank},
                                   {"RANK_ID", rank},
                                   {"DEVICE_ID", to_string(device++)}});
        }
        if (at.is_supervisors) {
            agents.push_back(
                {at.agent(), {{rank_variable, world}, {"MS_ROLE", "MS_SCHED"}, {"RANK_ID", "0"}}});
        }
        for (auto& each : agents) {
            each.variables.insert({{"MS_SCHED_HOST", at.supervisor.address},
                                   {"MS_SCHED_PORT", to_string(at.supervisor.engine_port)},
                                   {"MS_WORKER_NUM", world},
                                   {"RANK_SIZE", world}});
            if (!variables_for(at.plan).contains("MS_TOPO_TIMEOUT")) {
                each.variables["MS_TOPO_TIMEOUT"] = "600";
            }
        }
        return agents;
    }

    bool is_joined() const override { return true; }
    int helpers() const override { return 1; }
};

class torchrun final : public engine {
public:
    void check(const manifest& plan) const override {
        const auto* probe = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))";
        if (os::run_briefly({plan.python, "-P", "-c", probe}, 60s).first != 0) {
            throw std::runtime_error("the torchrun engine needs torch, which " + plan.python +
                                     " cannot import. Install PyTorch in that environment.");
        }
    }

    std::vector<invocation> start(const host_plan& at) const override {
        const auto& plan = at.plan;
        const auto own = at.supervisor.address + ":" + to_string(at.supervisor.engine_port);
        const bool is_alone = plan.nnodes == 1 && plan.rdzv_backend == "c10d";
        // One host lets torchrun choose the port, which has no race.
        const auto chosen = is_alone ? at.address + ":0" : own;
        words line{at.python,
                   "-P",
                   "-m",
                   "torch.distributed.run",
                   "--no-python",
                   "--nnodes=" + to_string(plan.nnodes),
                   "--nproc-per-node=" + to_string(plan.nprocs),
                   "--max-restarts=" + to_string(plan.max_restarts),
                   "--rdzv-backend=" + plan.rdzv_backend,
                   "--rdzv-id=" + plan.id,
                   "--rdzv-endpoint=" + (plan.rdzv_endpoint.empty() ? chosen : plan.rdzv_endpoint),
                   "--local-addr=" + at.address};
        if (plan.rdzv_backend == "static") {
            line.push_back("--node-rank=" + to_string(at.node_rank));
        } else if (plan.rdzv_backend == "c10d" &&
                   (plan.rdzv_endpoint.empty() || !at.is_supervisors ||
                    plan.rdzv_endpoint.starts_with(at.address + ":"))) {
            // torchrun would guess from the host's name, and may find nobody to serve.
            const bool serves = plan.rdzv_endpoint.empty()
                                    ? at.is_supervisors
                                    : plan.rdzv_endpoint.starts_with(at.address + ":");
            line.push_back(serves ? "--rdzv-conf=is_host=1" : "--rdzv-conf=is_host=0");
        }
        return {{line + plan.engine_args + at.agent(), {}}};
    }

    rank_position position_of(const manifest& /*plan*/, os::environment variables) const override {
        return {number_in(variables["RANK"]), number_in(variables["WORLD_SIZE"])};
    }

    bool may_leave_host(const manifest& plan) const override {
        return plan.nnodes > 1 || !plan.rdzv_endpoint.empty();
    }
    bool is_joined() const override { return true; }
    bool is_elastic() const override { return true; }
};

class mpi final : public engine {
public:
    void check(const manifest& plan) const override { mpiexec(plan); }

    std::vector<invocation> start(const host_plan& at) const override {
        const auto& plan = at.plan;
        words line{mpiexec(plan), "-n", to_string(plan.world())};
        const auto version = os::run_briefly({line.front(), "--version"}, 20s).second;
        const bool is_open_mpi =
            version.find("Open MPI") != version.npos || version.find("OpenRTE") != version.npos;
        if (is_open_mpi) {
            // Other engines neither refuse these nor pin a rank and its workers to one core.
            line = line + words{"--allow-run-as-root", "--oversubscribe"};
            if (!has_argument(plan, "--bind-to")) {
                line = line + words{"--bind-to", "none"};
            }
            line = line + (may_leave_host(plan) ? forwarding(plan) : words{});
        }
        if (plan.nnodes > 1) {
            line = line + words{is_open_mpi ? "-N" : "-ppn", to_string(plan.nprocs)};
        }
        return {{line + plan.engine_args + at.agent(), {}}};
    }

    rank_position position_of(const manifest& /*plan*/, os::environment variables) const override {
        if (variables.contains("OMPI_COMM_WORLD_RANK")) {
            return {number_in(variables["OMPI_COMM_WORLD_RANK"]),
                    number_in(variables["OMPI_COMM_WORLD_SIZE"])};
        }
        return {number_in(variables["PMI_RANK"]), number_in(variables["PMI_SIZE"])};
    }

    bool may_leave_host(const manifest& plan) const override {
        return plan.nnodes > 1 || has_argument(plan, "host") || has_argument(plan, "machine") ||
               std::ranges::count(plan.engine_args, "-f") > 0 ||
               std::ranges::count(plan.engine_args, "-H") > 0 ||
               variables_for(plan).contains("SLURM_JOB_ID");
    }

private:
    static std::string mpiexec(const manifest& plan) {
        return tool(plan, "mpiexec", "Install mpich or openmpi, and mpi4py, from conda-forge.");
    }
    // Unlike MPICH, Open MPI gives other hosts only the variables that it is told to.
    static words forwarding(const manifest& plan) {
        constexpr std::array of_this_host{
            "OMPI_",    "PMIX_",      "PRTE_",           "SLURM",         "SSH_",
            "HOSTNAME", "BASH_FUNC_", "XDG_RUNTIME_DIR", session_variable};
        words line;
        for (const auto& entry : variables_for(plan)) {
            const auto& name = entry.first;
            if (std::ranges::none_of(of_this_host,
                                     [&](auto* own) { return name.starts_with(own); })) {
                line.insert(line.end(), {"-x", name});
            }
        }
        return line;
    }
};

// Since Slurm 22.05, srun does not inherit --cpus-per-task.
constexpr const char* batch_script = R"(#!/bin/sh
[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
exec srun "$@"
)";

class slurm final : public engine {
public:
    void check(const manifest& plan) const override { find(plan, plan.batch ? "sbatch" : "srun"); }

    std::vector<invocation> start(const host_plan& at) const override {
        const auto& plan = at.plan;
        const words size{"--nodes=" + to_string(plan.nnodes), "--ntasks=" + to_string(plan.world()),
                         "--ntasks-per-node=" + to_string(plan.nprocs), "--job-name=" + name(plan)};
        if (!plan.batch) {
            return {
                {words{find(plan, "srun")} + size + as_step(plan) + plan.engine_args + at.agent(),
                 {}}};
        }
        words for_batch;
        words for_step;
        for (const auto& word : plan.engine_args) {
            (word.starts_with("--mpi=") ? for_step : for_batch).push_back(word);
        }
        // The script only passes its arguments on, so that none is ever read by a shell.
        os::replace_file(at.folder / "batch.sh", batch_script);
        std::string log;
        for (const char letter : (at.folder / "engine.log").string()) {
            log.append(letter == '%' ? 2 : 1, letter);
        }
        const words line{find(plan, "sbatch"), "--wait", "--open-mode=append", "--output=" + log};
        return {{line + size + for_batch + words{(at.folder / "batch.sh").string()} + for_step +
                     at.agent(),
                 {}}};
    }

    rank_position position_of(const manifest& /*plan*/, os::environment variables) const override {
        return {number_in(variables["SLURM_PROCID"]), number_in(variables["SLURM_NTASKS"])};
    }

    bool may_leave_host(const manifest& /*plan*/) const override { return true; }

    bool gives_notice() const override { return true; }

    std::optional<int> requeues(const manifest& plan) const override {
        if (!plan.batch) {
            return std::nullopt;
        }
        const auto [code, text] = os::run_briefly(
            {find(plan, "squeue"), "--noheader", "--name=" + name(plan), "--Format=restartcnt"},
            20s);
        return code == 0 && text.empty() ? std::nullopt : std::optional(number_in(text));
    }

    words cancel(const manifest& plan) const override {
        return plan.batch ? words{find(plan, "scancel"), "--name=" + name(plan)} : words{};
    }

private:
    // In an allocation the kernel is often itself a step, which holds the processors.
    static words as_step(const manifest& plan) {
        auto variables = variables_for(plan);
        if (!variables.contains("SLURM_JOB_ID")) {
            return {};
        }
        int fewest = std::numeric_limits<int>::max();
        std::istringstream hosts(variables["SLURM_JOB_CPUS_PER_NODE"]); // As in "8(x2),4".
        for (std::string count; std::getline(hosts, count, ',');) {
            fewest = std::min(fewest, number_in(count));
        }
        words line{"--overlap"};
        if (fewest < std::numeric_limits<int>::max() && !has_argument(plan, "--cpus-per-")) {
            line.push_back("--cpus-per-task=" + to_string(std::max(fewest / plan.nprocs, 1)));
        }
        if (variables.contains("SLURM_CPU_BIND")) {
            line.emplace_back("--cpu-bind=none"); // That step's mask does not fit this one.
        }
        return line;
    }
    static std::string name(const manifest& plan) { return "xspawn-" + plan.id; }
    static std::string find(const manifest& plan, const char* program) {
        return tool(plan, program, "Launch from a login node of the cluster.");
    }
};

} // namespace

const std::vector<std::string>& engine_names() {
    static const words names{"local", "torchrun", "mpi", "slurm", "mindspore"};
    return names;
}

const engine& engine_named(const std::string& name) {
    static const std::tuple<local, torchrun, mpi, slurm, mindspore> engines;
    const auto all = std::apply(
        [](const auto&... each) { return std::vector<const engine*>{&each...}; }, engines);
    const auto at = std::ranges::find(engine_names(), name) - engine_names().begin();
    if (at == std::ssize(all)) {
        throw std::invalid_argument(fmt::format("there is no engine '{}'; there are {}", name,
                                                fmt::join(engine_names(), ", ")));
    }
    return *all.at(static_cast<std::size_t>(at));
}

void require_jobs() {
    if (!os::this_platform.has_jobs) {
        throw std::runtime_error(fmt::format(
            "detached jobs, engines and the running of scripts need Linux; on {}, launch a "
            "function on this host, with wait=False for the background.",
            os::this_platform.name));
    }
}

void check_plan(const manifest& plan) {
    const auto& chosen = engine_named(plan.engine);
    if (plan.engine != "local" || plan.nnodes > 1) {
        require_jobs();
    }
    const auto is_odd = [](unsigned char letter) { return letter == '/' || std::iscntrl(letter); };
    if (plan.name.size() > 100 || plan.name == "." || std::ranges::any_of(plan.name, is_odd)) {
        throw std::invalid_argument("a job's name is one line of at most 100 bytes, with no /");
    }
    if (plan.grace > 0 && plan.kind == "command") {
        throw std::invalid_argument(
            "a grace is for functions and scripts, which can ask xspawn.stopping()");
    }
    if (plan.batch && plan.engine != "slurm") {
        throw std::invalid_argument("batch is for the slurm engine");
    }
    if (!chosen.is_elastic() && (!plan.rdzv_endpoint.empty() || plan.rdzv_backend != "c10d")) {
        throw std::invalid_argument("the rendezvous options are for the torchrun engine");
    }
    if (plan.kind == "command" &&
        os::find_program(plan.command.at(0), variables_for(plan)).empty()) {
        const auto& name = plan.command.front();
        std::error_code ignored;
        throw std::runtime_error(
            !fs::is_regular_file(name, ignored) ? "cannot find the command " + name
            : name.find('/') == name.npos
                ? fmt::format("{0} is not on PATH; write ./{0}", name)
                : fmt::format("{0} is not executable; use chmod +x {0}", name));
    }
    chosen.check(plan);
}

os::environment variables_for(const manifest& plan) {
    auto variables = plan.variables;
    variables.merge(os::own_environment());
    return variables;
}

} // namespace xspawn::jobs
