#include "cli/kernelspec.hpp"

#include "base/messages.hpp"
#include "os/program.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace xspawn::cli {
namespace {

fs::path users_data_folder(const installation& own) {
    const auto [code, text] = os::run_briefly(
        {own.python, "-P", "-c",
         "import json, jupyter_core.paths as p; print('\\n', json.dumps([p.jupyter_data_dir()]))"},
        std::chrono::minutes(1));
    if (code != 0) {
        throw std::runtime_error("cannot find Jupyter's folder; use --prefix.\n" + text);
    }
    return json::parse(text.substr(text.rfind("\n ["))).at(0).get<std::string>();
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
        fs::absolute(prefix.empty() ? users_data_folder(own) : fs::path(prefix) / "share/jupyter") /
        "kernels" / name;
    if (fs::is_symlink(folder)) {
        fs::remove(folder); // Writing through it would change another environment's files.
    }
    fs::create_directories(folder);
    const json spec{
        {"display_name", fmt::format("Python ({})", name)},
        {"argv", own.kernel("{connection_file}")},
        {"language", "python"},
        {"metadata", {{"debugger", true}, {"supported_encryption", json::array({"curve"})}}}};
    os::write_file(folder / "kernel.json", spec.dump(2) + "\n");
    os::write_file(folder / "logo-svg.svg", os::read_file(own.package / "logo-svg.svg"));
    fmt::print("Registered \"Python ({})\" in {}\n", name, folder.string());
    return 0;
}

} // namespace xspawn::cli
