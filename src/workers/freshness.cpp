#include "workers/freshness.hpp"

#include "os/survey.hpp"

#include <algorithm>
#include <array>
#include <filesystem>

namespace xspawn::workers {
namespace fs = std::filesystem;
namespace {

std::optional<std::string> value_in(const os::environment& variables, const std::string& name) {
    const auto found = variables.find(name);
    return found == variables.end() ? std::nullopt : std::optional(found->second);
}

} // namespace

bool is_read_late(std::string_view variable) {
    static constexpr std::array names = std::to_array<std::string_view>(
        {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK",
         "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES",
         "TORCH_NCCL_ASYNC_ERROR_HANDLING", "PL_GLOBAL_SEED", "PL_SEED_WORKERS",
         "TORCHINDUCTOR_CACHE_DIR", "NPROC", "MIXED_PRECISION", "__PYVENV_LAUNCHER__"});
    static constexpr std::array prefixes = std::to_array<std::string_view>(
        {"ROLE_", "TORCHELASTIC_", "GLOO_", "NCCL_", "XSPAWN_", "ACCELERATE_"});
    return std::ranges::find(names, variable) != names.end() ||
           std::ranges::any_of(prefixes, [&](auto prefix) { return variable.starts_with(prefix); });
}

std::string mismatch(const template_origin& made, const conditions& wanted) {
    if (made.command != wanted.command) {
        return "the interpreter or its flags changed";
    }
    // The notebook may have made the changes that the template's own imports made, or not yet.
    for (const auto* variables : {&wanted.variables, &made.at_start}) {
        for (const auto& [name, ignored] : *variables) {
            const auto value = value_in(wanted.variables, name);
            const bool matters = !is_read_late(name) || made.variables_read.contains(name);
            if (value != value_in(made.at_start, name) &&
                value != value_in(made.after_imports, name) && matters) {
                return "the environment variable " + name + " changed";
            }
        }
    }
    for (const auto& name : wanted.varying) {
        if (made.variables_read.contains(name)) {
            return "a library reads " + name + " as it is imported";
        }
    }
    if (made.traits != os::inherited_traits()) {
        return "the umask, priority, processor set or a resource limit changed";
    }
    return {};
}

std::string shadowing(const template_origin& made, const conditions& wanted) {
    for (const auto& folder : wanted.search_path) {
        if (std::ranges::find(made.search_path, folder) != made.search_path.end()) {
            continue;
        }
        // Asked by name: the folder may hold a million images.
        for (const auto& name : made.packages) {
            const auto stem = (fs::path(folder) / name).string();
            if (os::change_stamp(stem + ".py") != 0 ||
                os::change_stamp(stem + "/__init__.py") != 0) {
                return stem + " has the name of an installed module";
            }
        }
    }
    return {};
}

std::string changed_on_disk(const std::map<std::string, std::int64_t>& stamps) {
    for (const auto& [path, stamp] : stamps) {
        if (os::change_stamp(path) != stamp) {
            return "an installed package changed (" + path + ")";
        }
    }
    return {};
}

} // namespace xspawn::workers
