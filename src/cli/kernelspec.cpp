#include "cli/kernelspec.hpp"

#include "base/messages.hpp"
#include "os/descriptor.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace xspawn::cli {
namespace {

fs::path users_data_folder() {
    auto variables = os::own_environment();
    if (const auto& own = variables["JUPYTER_DATA_DIR"]; !own.empty()) {
        return own;
    }
    const auto& shared = variables["XDG_DATA_HOME"];
    return (shared.empty() ? fs::path(variables["HOME"]) / ".local/share" : fs::path(shared)) /
           "jupyter";
}

bool is_allowed(unsigned char letter) {
    return std::islower(letter) != 0 || std::isdigit(letter) != 0 ||
           std::string_view("._-").find(static_cast<char>(letter)) != std::string_view::npos;
}

} // namespace

int register_kernel(const installation& own, const std::string& name, const std::string& prefix) {
    if (name.empty() || name.starts_with('.') || !std::ranges::all_of(name, is_allowed)) {
        throw usage_error("a kernel's name has only a-z, 0-9, '.', '_' and '-', not '" + name +
                          "'");
    }
    const auto folder =
        fs::absolute(prefix.empty() ? users_data_folder() : fs::path(prefix) / "share/jupyter") /
        "kernels" / name;
    if (fs::is_symlink(folder)) {
        fs::remove(folder); // Writing through it would change another environment's files.
    }
    fs::create_directories(folder);
    const json spec{{"display_name", fmt::format("Python ({})", name)},
                    {"argv", own.kernel("{connection_file}")},
                    {"language", "python"},
                    {"metadata", {{"debugger", true}}}};
    os::write_file(folder / "kernel.json", spec.dump(2) + "\n");
    fs::copy_file(own.job_program.parent_path() / "logo-svg.svg", folder / "logo-svg.svg",
                  fs::copy_options::overwrite_existing);
    fmt::print("Registered \"Python ({})\" in {}\n", name, folder.string());
    return 0;
}

} // namespace xspawn::cli
