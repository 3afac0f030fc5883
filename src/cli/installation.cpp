#include "cli/installation.hpp"

namespace xspawn::cli {

installation::installation(const fs::path& program, fs::path interpreter, fs::path its_prefix)
    : python(std::move(interpreter)), prefix(std::move(its_prefix)),
      job_program(program.parent_path() / "xspawn-job") {}

std::vector<std::string> installation::command() const {
    return {python, "-P", "-m", "xspawn"};
}

std::vector<std::string> installation::kernel(const std::string& connection_file) const {
    return {python, "-P",           "-c", "from xspawn._programs.kernel import main; main()",
            "-f",   connection_file};
}

} // namespace xspawn::cli
