#include "ranks/placement.hpp"

#include "os/platform.hpp"
#include "os/program.hpp"

#include <algorithm>

namespace xspawn::ranks {

os::environment rank_variables(const meeting& ranks, int rank, const os::environment& inherited) {
    using std::to_string;
    const auto& hosts = ranks.hosts;
    const auto& own = hosts.at(static_cast<std::size_t>(rank));
    std::vector<std::string> distinct;
    for (const auto& host : hosts) {
        if (std::ranges::find(distinct, host) == distinct.end()) {
            distinct.push_back(host);
        }
    }
    const auto neighbours = std::ranges::count(hosts, own);
    os::environment variables{
        {"RANK", to_string(rank)},
        {"WORLD_SIZE", to_string(hosts.size())},
        {"LOCAL_RANK", to_string(std::count(hosts.begin(), hosts.begin() + rank, own))},
        {"LOCAL_WORLD_SIZE", to_string(neighbours)},
        {"GROUP_RANK", to_string(std::ranges::find(distinct, own) - distinct.begin())},
        {"GROUP_WORLD_SIZE", to_string(distinct.size())},
        {"ROLE_NAME", "default"},
        {"ROLE_RANK", to_string(rank)},
        {"ROLE_WORLD_SIZE", to_string(hosts.size())},
        {"MASTER_ADDR", ranks.address},
        {"MASTER_PORT", to_string(ranks.port)},
        {"TORCHELASTIC_RUN_ID", ranks.run_id},
        {"TORCHELASTIC_RESTART_COUNT", to_string(ranks.attempt)},
        {"TORCHELASTIC_MAX_RESTARTS", to_string(ranks.max_restarts)},
        {"TORCHELASTIC_USE_AGENT_STORE", "True"}};
    if (!inherited.contains("TORCH_NCCL_ASYNC_ERROR_HANDLING")) {
        variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1";
    }
    if (!inherited.contains("OMP_NUM_THREADS") && neighbours > 1) {
        variables["OMP_NUM_THREADS"] = "1";
    }
    return variables;
}

int count_gpus(const std::string& program, const std::string& python,
               const os::environment& variables) {
    const auto ask = [&](std::vector<std::string> command) {
        const auto [code, text] =
            os::run_briefly(std::move(command), std::chrono::seconds(120), variables);
        const auto last_line = text.substr(text.rfind('\n', text.size() - 2) + 1);
        return code == 0 ? std::strtol(last_line.c_str(), nullptr, 10) : 0;
    };
    auto count = os::this_platform.has_jobs ? ask({program, "devices"}) : 0;
    if (count < 1) { // Slower, but torch knows the other makers' too.
        count = ask({python, "-P", "-c",
                     "import torch; print(torch.cuda.device_count() or torch.xpu.device_count())"});
    }
    if (count < 1) {
        throw std::runtime_error("no CUDA device is visible, nor another GPU, so there cannot be "
                                 "one rank for each GPU. Check nvidia-smi "
                                 "and CUDA_VISIBLE_DEVICES, or give a number of ranks.");
    }
    return static_cast<int>(count);
}

} // namespace xspawn::ranks
