#include "cli/installation.hpp"

namespace xspawn::cli {

installation::installation(const fs::path& program, std::string interpreter, fs::path its_prefix)
    : python(std::move(interpreter)), prefix(std::move(its_prefix)), package(program.parent_path()),
      job_program((package / "xspawn-job").string()) {}

std::vector<std::string> installation::command() const {
    return {python, "-P", "-m", "xspawn"};
}

std::vector<std::string> installation::kernel(const std::string& connection_file) const {
    // Not with -P, under which IPython would not put the notebook's folder on the path later.
    const auto* boot = "import sys; sys.flags.safe_path or sys.path.pop(0); "
                       "from xspawn._programs.kernel import main; main()";
    return {python, "-c", boot, "-f", connection_file};
}

} // namespace xspawn::cli
