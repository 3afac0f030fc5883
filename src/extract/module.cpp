#include "extract/module.hpp"

#include "base/digest.hpp"
#include "os/files.hpp"

namespace xspawn::extract {
namespace fs = std::filesystem;
namespace {

// A module holds the notebook's values, and those may be passwords.
void write_privately(const fs::path& path, std::string_view data) {
    os::write_file(path, data);
    std::error_code ignored; // Some file systems have no permissions.
    fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write, ignored);
}

} // namespace

module_text compose_module(const cell_history& cells, const std::set<excerpt>& excerpts) {
    module_text text;
    int written = 0;
    const auto write = [&](const std::string& line) {
        text.source.append(line).push_back('\n');
        ++written;
    };
    write("# Definitions that xspawn extracted from a notebook.");
    for (const auto& piece : excerpts) {
        const auto& from = cells.at(piece.cell);
        const auto span = from.statements.at(piece.statement);
        const auto line = [&](int number) -> const std::string& {
            return from.lines.at(static_cast<std::size_t>(number) - 1);
        };
        write("");
        write("# Cell " + from.label);
        if (line(span.first).find_first_of(" \t") == 0) {
            write("if True:"); // Columns must stay as they were, and the file must parse.
        }
        text.shifts[piece] = written + 1 - span.first;
        text.lines.runs.push_back(
            {written + 1, span.last - span.first + 1, from.label, span.first + from.lines_above});
        for (int number = span.first; number <= span.last; ++number) {
            write(line(number));
        }
    }
    return text;
}

fs::path write_module(const fs::path& root, const module_text& text,
                      const std::map<std::string, std::string_view>& files) {
    const auto lines = text.lines.to_text();
    auto all = files;
    all[source_file_name] = text.source;
    all[line_map_file_name] = lines;
    std::string digests;
    for (const auto& [name, content] : all) {
        digests += name + digest(content);
    }
    auto folder = root / ("xspawn_" + digest(digests).substr(0, 16));
    if (fs::exists(folder)) {
        for (const auto& [name, content] : all) {
            if (!fs::exists(folder / name)) { // A cleaner of temporary files has been here.
                write_privately(folder / name, content);
            }
        }
        return folder;
    }
    const auto draft = root / (".draft-" + random_id());
    std::error_code ignored;
    try {
        fs::create_directories(root);
        os::make_private_folder(draft);
        for (const auto& [name, content] : all) {
            write_privately(draft / name, content);
        }
        fs::rename(draft, folder);
    } catch (const std::system_error&) {
        os::remove_folder(draft);
        if (!fs::exists(folder, ignored)) {
            throw;
        }
    }
    return folder;
}

} // namespace xspawn::extract
