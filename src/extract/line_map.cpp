#include "extract/line_map.hpp"

#include "os/descriptor.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <charconv>

namespace xspawn::extract {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(line_run, line, count, cell, cell_line)

namespace {
constexpr int format_version = 1;
}

std::optional<line_run> line_map::run_at(int line) const {
    for (const auto& run : runs) {
        if (line >= run.line && line < run.line + run.count) {
            return run;
        }
    }
    return std::nullopt;
}

std::string line_map::to_text() const {
    return nlohmann::json{{"version", format_version}, {"runs", runs}}.dump();
}

line_map line_map::beside(const std::filesystem::path& source) {
    if (source.filename() != source_file_name) {
        return {};
    }
    try {
        const auto stored =
            nlohmann::json::parse(os::read_file(source.parent_path() / line_map_file_name));
        if (stored.at("version") == format_version) {
            return {stored.at("runs").get<std::vector<line_run>>()};
        }
        return {};
    } catch (const nlohmann::json::exception&) {
        return {}; // Somebody else's source.py.
    }
}

namespace {

// A place as Python prints it: `File "PATH", line 3` in a traceback, or `PATH:3` in a warning.
struct mention {
    std::size_t start = 0;
    std::size_t end = 0;
    int line = 0;
};

std::optional<mention> mention_of(std::string_view text, std::size_t at, std::size_t path_size) {
    constexpr std::string_view opening = "File \"";
    constexpr std::string_view in_traceback = "\", line ";
    auto rest = text.substr(at + path_size);
    const bool quoted = rest.starts_with(in_traceback) && text.substr(0, at).ends_with(opening);
    if (!quoted && !rest.starts_with(':')) {
        return std::nullopt;
    }
    rest.remove_prefix(quoted ? in_traceback.size() : 1);
    int line = 0;
    const auto parsed = std::from_chars(rest.data(), rest.data() + rest.size(), line);
    return mention{at - (quoted ? opening.size() : 0),
                   static_cast<std::size_t>(parsed.ptr - text.data()), line};
}

} // namespace

std::string name_cells(std::string text, const std::string& folder) {
    if (folder.empty() || text.find(folder) == std::string::npos) {
        return text;
    }
    constexpr std::size_t longest_tail = 80;
    const std::string_view all = text;
    const std::string_view file_name = source_file_name;
    std::string result;
    std::size_t copied = 0;
    for (auto at = all.find(folder); at != all.npos; at = all.find(folder, at + 1)) {
        const auto name_at = all.substr(at + folder.size(), longest_tail).find(file_name);
        if (name_at == all.npos || at < copied) {
            continue;
        }
        const auto path = all.substr(at, folder.size() + name_at + file_name.size());
        const auto found = mention_of(all, at, path.size());
        if (!found) {
            continue;
        }
        if (const auto run = line_map::beside(path).run_at(found->line)) {
            result += all.substr(copied, found->start - copied);
            result += fmt::format("Cell {}, line {}", run->cell,
                                  run->cell_line + found->line - run->line);
            copied = found->end;
        }
    }
    return result.append(all.substr(copied));
}

std::string name_cell_files(std::string text,
                            const std::function<std::string(const std::string&, int)>& label_of) {
    constexpr std::string_view ending = ".py";
    if (text.find(ending) == std::string::npos) {
        return text;
    }
    const std::string_view all = text;
    std::string result;
    std::size_t copied = 0;
    for (auto dot = all.find(ending); dot != all.npos; dot = all.find(ending, dot + 1)) {
        const auto at = std::max(all.find_last_of("\" \t\n", dot) + 1, copied);
        const auto path = all.substr(at, dot + ending.size() - at);
        const auto found = mention_of(all, at, path.size());
        if (!found) {
            continue;
        }
        if (const auto label = label_of(std::string(path), found->line); !label.empty()) {
            result += all.substr(copied, found->start - copied);
            result += fmt::format("Cell {}, line {}", label, found->line);
            copied = found->end;
        }
    }
    return result.append(all.substr(copied));
}

} // namespace xspawn::extract
