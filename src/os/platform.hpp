// What differs between the builds of src/os/. docs/architecture.md lists the folders of each.
#pragma once

#include <cstddef>

namespace xspawn::os {

struct platform {
    const char* name;
    bool has_jobs = false; // With supervisors and engines.
    // Whether notebooks there are written for fork, so that one may be the last resort.
    bool forks_by_default = false;
    std::size_t atomic_write = 4096; // So many bytes are never torn in a pipe.
    const char* program_suffix = "";
    char list_separator = ':'; // As in PATH.
    const char* home_variable = "HOME";
};

extern const platform this_platform;

} // namespace xspawn::os
