// Where the rest of xspawn is, as seen from the command.
#pragma once

#include "base/options.hpp"

namespace xspawn::cli {

namespace fs = std::filesystem;

struct installation {
    // xspawn/__main__.py gives these three.
    installation(const fs::path& program, std::string interpreter, fs::path its_prefix);

    std::string python;
    fs::path prefix;
    fs::path package;
    std::string job_program;

    // The words that run this command, and the kernel.
    std::vector<std::string> command() const;
    std::vector<std::string> kernel(const std::string& connection_file) const;
    xspawn::options options() const { return {prefix, os::own_environment()}; }
};

// The user has written the command wrongly, which has an exit code of its own.
struct usage_error : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
};

constexpr int exit_code_of_usage = 2;

} // namespace xspawn::cli
