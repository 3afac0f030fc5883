// Whether a worker from a template would still be what a new interpreter is.
#pragma once

#include "os/process.hpp"

#include <nlohmann/json.hpp>

#include <set>

namespace xspawn::workers {

// What a template was made from. It reports this once it has imported its modules.
struct template_origin {
    std::vector<std::string> command;
    std::string traits;
    os::environment at_start;
    os::environment after_imports;
    std::set<std::string> packages;              // Top-level names of its modules.
    std::vector<std::string> search_path;        // Its own sys.path.
    std::map<std::string, std::int64_t> folders; // Change stamps, here and below.
    std::map<std::string, std::int64_t> files;
    std::set<std::string> variables_read; // By its imports, as far as Python shows it.
    std::size_t memory_bytes = 0; // Those that are resident or committed, whichever are more.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(template_origin, command, traits, at_start, after_imports,
                                   packages, search_path, folders, files, variables_read,
                                   memory_bytes)

// What a worker is to start with.
struct conditions {
    std::vector<std::string> command;
    os::environment variables;
    std::vector<std::string> search_path;
    std::set<std::string> varying; // Variables that each such worker has its own value of.
};

// Whether native code reads this variable only when it is needed, and not when it is loaded.
bool is_read_late(std::string_view variable);

// Each gives the reason that the template will not do, or nothing.
std::string mismatch(const template_origin& made, const conditions& wanted);
std::string shadowing(const template_origin& made, const conditions& wanted);
std::string changed_on_disk(const std::map<std::string, std::int64_t>& stamps);

} // namespace xspawn::workers
