// Where the rest of xspawn is, as seen from the command.
#pragma once

#include "base/options.hpp"

namespace xspawn::cli {

namespace fs = std::filesystem;

struct installation {
    installation();

    fs::path command;
    fs::path prefix;
    fs::path python;
    fs::path job_program;
    fs::path kernel; // It may not exist: the extension builds without it.

    xspawn::options options() const { return {prefix, os::own_environment()}; }
};

// The user has written the command wrongly, which has an exit code of its own.
struct usage_error : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
};

constexpr int exit_code_of_usage = 2;

} // namespace xspawn::cli
