// The user's options. Each comes from XSPAWN_<NAME>, else from the first xspawn.json on Jupyter's
// configuration path that has it, else from its default. A wrong key or value throws
// std::invalid_argument, which names it and where it stands.
#pragma once

#include "os/process.hpp"

#include <filesystem>

namespace xspawn {

// Workers start with this variable set to their workspace's id. Their descendants inherit it,
// which is how one that left its parent, group and terminal session is still found.
constexpr const char* session_variable = "XSPAWN_SESSION";

struct option {
    enum class kind { flag, count, limit, size }; // The last two may be 0, for no limit.

    std::string name;
    kind form;
    std::int64_t preset;
    std::string meaning;
};

const std::vector<option>& all_options();
std::int64_t parse_option(const std::string& name, const std::string& text,
                          const std::string& source);

class options {
public:
    // `prefix` is that of the Python environment. The files are read now.
    options(const std::filesystem::path& prefix, const os::environment& variables);

    // The value, and where it comes from.
    std::pair<std::int64_t, std::string> find(const std::string& name) const;
    std::int64_t operator[](const std::string& name) const { return find(name).first; }

private:
    void read(const std::filesystem::path& file);

    std::map<std::string, std::pair<std::int64_t, std::string>> m_from_files;
};

// What holds numeric libraries to so many threads; nothing for 0.
os::environment thread_variables(std::int64_t threads);
// A sentence for each XSPAWN_* variable that means nothing.
std::vector<std::string> unknown_variables(const os::environment& variables);

} // namespace xspawn
