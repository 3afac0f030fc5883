// xspawn run
#pragma once

#include "cli/installation.hpp"
#include "jobs/job.hpp"

namespace xspawn::cli {

struct run_request {
    jobs::manifest
        plan; // With the kind "notebook" for one. Its command is the file and its arguments.
    std::string nprocs; // As written; empty if it was not.
    std::string entry;
    std::string output;
    bool detach = false;
    // For `xspawn export`: where the entry is written, in place of its launch.
    std::string script;
    bool overwrites = false;
    bool checks = true;
};

// Both return the exit code.
int run(const installation& own, run_request request);
int run_notebook(const installation& own, const run_request& request);

} // namespace xspawn::cli
