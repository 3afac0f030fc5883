#include "base/options.hpp"

#include "os/platform.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>
#include <thread>

namespace xspawn {
namespace fs = std::filesystem;
namespace {

using kind = option::kind;

std::string in_case(std::string text, int (*convert)(int)) {
    for (auto& letter : text) {
        letter = static_cast<char>(convert(static_cast<unsigned char>(letter)));
    }
    return text;
}

std::string variable_of(const std::string& name) {
    return "XSPAWN_" + in_case(name, std::toupper);
}

std::string known_names() {
    std::vector<std::string> names;
    for (const auto& each : all_options()) {
        names.push_back(each.name);
    }
    return fmt::format("there are {}", fmt::join(names, ", "));
}

const option& option_named(const std::string& name, const std::string& source) {
    const auto found = std::ranges::find(all_options(), name, &option::name);
    if (found == all_options().end()) {
        throw std::invalid_argument(fmt::format("there is no option '{}'{}; {}", name,
                                                source == name ? "" : " (" + source + ")",
                                                known_names()));
    }
    return *found;
}

std::vector<fs::path> configuration_path(const fs::path& prefix, os::environment variables) {
    std::vector<fs::path> folders;
    std::istringstream listed(variables["JUPYTER_CONFIG_PATH"]);
    for (std::string folder; std::getline(listed, folder, os::this_platform.list_separator);) {
        folders.emplace_back(folder);
    }
    const auto& own = variables["JUPYTER_CONFIG_DIR"];
    folders.push_back(own.empty()
                          ? fs::path(variables[os::this_platform.home_variable]) / ".jupyter"
                          : fs::path(own));
    folders.insert(folders.end(),
                   {prefix / "etc/jupyter", "/usr/local/etc/jupyter", "/etc/jupyter"});
    return folders;
}

} // namespace

const std::vector<option>& all_options() {
    static const std::vector<option> table = {
        {"fork", kind::flag, 1, "fork workers while that is safe, if no start method was chosen"},
        {"warm", kind::flag, 1,
         "start workers from a clean template that has imported your libraries"},
        {"warm_idle", kind::count, 300, "seconds after which an unused template is released"},
        {"warm_memory", kind::size, std::int64_t{1} << 30,
         "bytes for all templates, where each can give only one worker; 0 is no limit"},
        {"last_resort", kind::flag, 1,
         "fork for a start that has a value which cannot be sent, if no start method was chosen"},
        {"labels", kind::flag, 1, "label each line where several workers speak"},
        {"hints", kind::flag, 1, "point out common mistakes with processes, and deadlocks"},
        {"output_cap", kind::count, 2'500'000, "bytes of worker output that a cell shows"},
        {"max_workers", kind::count, std::max(256U, 4 * std::thread::hardware_concurrency()),
         "live workers, at any depth"},
        {"threads", kind::limit, 0,
         "threads of each worker's numeric libraries; 0 leaves it to them"},
        {"shared_memory", kind::size, 0,
         "bytes of values that a process keeps in shared memory, not on disk; 0 is no limit"},
        {"panel", kind::flag, 1, "show each rank's state during a launch"},
        {"progress", kind::flag, 1, "show a line of progress for a map that takes long"},
        {"hang_after", kind::count, 30,
         "seconds without progress after which ranks' places are shown"},
        {"lost_after", kind::count, 60,
         "seconds of silence after which a job's host counts as lost"},
    };
    return table;
}

std::int64_t parse_option(const std::string& name, const std::string& text,
                          const std::string& source) {
    const auto form = option_named(name, source).form;
    const auto word = in_case(text, std::tolower);
    if (form == kind::flag) {
        static const std::map<std::string, bool> words = {{"1", true},    {"on", true},
                                                          {"true", true}, {"0", false},
                                                          {"off", false}, {"false", false}};
        if (!words.contains(word)) {
            throw std::invalid_argument(fmt::format("{} must be 0 or 1, not '{}'", source, text));
        }
        return words.at(word) ? 1 : 0;
    }
    std::int64_t number = -1;
    const auto* end = word.data() + word.size();
    const std::string_view unit(std::from_chars(word.data(), end, number).ptr, end);
    const bool is_bytes = form == kind::size || name == "output_cap";
    const auto power = is_bytes && unit.size() == 1 ? std::string_view(" kmg").find(unit) : 0;
    const bool is_whole = unit.empty() || (power != 0 && power != unit.npos);
    if (!is_whole || number < (form == kind::count ? 1 : 0) ||
        number >= std::int64_t{1} << (44 - (10 * power))) {
        throw std::invalid_argument(
            fmt::format("{} must be a {}whole number{}, not '{}'", source,
                        form == kind::count ? "positive " : "",
                        is_bytes ? " of bytes, with K, M or G if you like" : "", text));
    }
    return number << (10 * power);
}

options::options(const fs::path& prefix, const os::environment& variables) {
    for (const auto& folder : configuration_path(prefix, variables)) {
        if (std::error_code ignored; fs::exists(folder / "xspawn.json", ignored)) {
            read(folder / "xspawn.json");
        }
    }
}

void options::read(const fs::path& file) {
    nlohmann::json content;
    try {
        content = nlohmann::json::parse(os::read_file(file), nullptr, true, true);
    } catch (const nlohmann::json::exception& error) {
        const std::string why = error.what();
        throw std::invalid_argument(fmt::format("{} cannot be read as JSON: {}", file.string(),
                                                why.substr(why.find(']') + 2)));
    }
    if (!content.is_object()) {
        throw std::invalid_argument(file.string() + R"( must be an object, as in {"threads": 1})");
    }
    for (const auto& [name, value] : content.items()) {
        const auto text = value.is_string() ? value.get<std::string>() : value.dump();
        const auto number = parse_option(name, text, fmt::format("{} in {}", name, file.string()));
        m_from_files.try_emplace(name, number, file.string());
    }
}

std::pair<std::int64_t, std::string> options::find(const std::string& name) const {
    const auto variable = variable_of(name);
    if (const char* text = std::getenv(variable.c_str()); text != nullptr && *text != '\0') {
        return {parse_option(name, text, variable), variable};
    }
    const auto found = m_from_files.find(name);
    return found != m_from_files.end()
               ? found->second
               : std::pair(option_named(name, name).preset, std::string("default"));
}

os::environment thread_variables(std::int64_t threads) {
    os::environment variables;
    for (const std::string library : {"OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA"}) {
        if (threads > 0) {
            variables[library + "_NUM_THREADS"] = std::to_string(threads);
        }
    }
    return variables;
}

std::vector<std::string> unknown_variables(const os::environment& variables) {
    std::set<std::string> known{session_variable, "XSPAWN_STATE_DIR", "XSPAWN_CACHE_DIR",
                                "XSPAWN_RANK", "XSPAWN_DEV_DIR"};
    for (const auto& each : all_options()) {
        known.insert(variable_of(each.name));
    }
    std::vector<std::string> sentences;
    for (const auto& [name, value] : variables) {
        if (name.starts_with("XSPAWN_") && !known.contains(name)) {
            sentences.push_back(
                fmt::format("{} is set, but is no option of xspawn; {}.", name, known_names()));
        }
    }
    return sentences;
}

} // namespace xspawn
