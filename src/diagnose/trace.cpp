#include "diagnose/trace.hpp"

#include "base/style.hpp"
#include "base/text.hpp"
#include "extract/line_map.hpp"
#include "os/descriptor.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ranges>

namespace xspawn::diagnose {
namespace {

constexpr std::size_t width = 75;

// With the same separators on all systems.
std::string file_of(const frame& at) {
    auto file = at.file;
    std::ranges::replace(file, '\\', '/');
    return file;
}

bool is_plumbing(const frame& at) {
    static constexpr std::array files = std::to_array<std::string_view>(
        {"/multiprocessing/process.py", "/multiprocessing/spawn.py", "/multiprocessing/pool.py",
         "/concurrent/futures/process.py", "<frozen runpy>"});
    const auto own = file_of(at);
    return own.find("/xspawn/_") != std::string::npos || at.file.starts_with("<frozen importlib") ||
           (at.file == "<string>" && at.function == "<module>" && at.line == 1) ||
           std::ranges::any_of(files, [&](auto file) { return own.ends_with(file); });
}

std::string source_line(int number, bool marked, std::string_view text) {
    return marked ? bold(fmt::format("{:->7} {}", fmt::format("> {}", number), text)) + "\n"
                  : fmt::format("{:>7} {}\n", number, text);
}

std::string render_frame(const frame& at) {
    const auto run = extract::line_map::beside(at.file).run_at(at.line);
    const auto cell = run ? run->cell : at.cell;
    const int shift = run ? run->cell_line - run->line : 0;
    auto text = cell.empty() ? fmt::format("File {}:{}", at.file, at.line)
                             : fmt::format("Cell {}, line {}", cell, at.line + shift);
    text += fmt::format(", in {}\n", at.function);

    // A frame brings its text if the file may no longer have it.
    const auto lines =
        split_lines(at.cell.empty() && at.text.empty() ? os::read_file(at.file) : "");
    if (at.line < 1 || static_cast<std::size_t>(at.line) > lines.size()) {
        return at.text.empty() ? text : text + source_line(at.line, true, at.text);
    }
    // The notebook's own lines get context; a library's would bury them.
    const int first = run ? std::max(at.line - 2, run->line) : at.line;
    const int last = run ? std::min(at.line + 2, run->line + run->count - 1) : at.line;
    for (int number = first; number <= last && std::cmp_less_equal(number, lines.size());
         ++number) {
        text += source_line(number + shift, number == at.line,
                            lines[static_cast<std::size_t>(number) - 1]);
    }
    return text;
}

std::string indent(const std::string& text) {
    std::string result;
    for (const auto& line : split_lines(text)) {
        result += "  | " + line + "\n";
    }
    return result;
}

bool is_installed(const frame& at) {
    return file_of(at).find("/lib/python3") != std::string::npos ||
           at.file.find("\\Lib\\") != std::string::npos || at.file.starts_with("<");
}

bool is_in_cell(const frame& at) {
    return !at.cell.empty() || extract::line_map::beside(at.file).run_at(at.line);
}

// See place_of. The end if there is no such frame.
stack::const_iterator users_frame(const stack& frames) {
    const std::array<bool (*)(const frame&), 3> tests{
        is_in_cell, [](const frame& at) { return !is_plumbing(at) && !is_installed(at); },
        [](const frame& at) { return !is_plumbing(at); }};
    for (const auto test : tests) {
        if (const auto at = std::find_if(frames.rbegin(), frames.rend(), test);
            at != frames.rend()) {
            return std::prev(at.base());
        }
    }
    return frames.end();
}

// faulthandler writes characters outside ASCII as \xHH, \uHHHH or \UHHHHHHHH.
std::string unescape(std::string_view text) {
    std::string result;
    while (!text.empty()) {
        const auto kind =
            text.size() > 1 && text[0] == '\\' ? std::string_view("xuU").find(text[1]) : text.npos;
        const std::size_t digits = kind == text.npos ? 0 : std::size_t{2} << kind;
        // It leaves a backslash as it is, as in C:\Users.
        if (digits == 0 ||
            std::min(text.find_first_not_of("0123456789abcdef", 2), text.size()) < digits + 2) {
            result += text[0];
            text.remove_prefix(1);
            continue;
        }
        const auto point = std::strtoul(std::string(text.substr(2, digits)).c_str(), nullptr, 16);
        const unsigned more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
        const auto lead = more == 0 ? 0U : 0xFF80U >> more;
        result += static_cast<char>(lead | (point >> (6 * more)));
        for (unsigned left = more; left > 0; --left) {
            result += static_cast<char>(0x80U | ((point >> (6 * (left - 1))) & 0x3FU));
        }
        text.remove_prefix(digits + 2);
    }
    return result;
}

} // namespace

void from_json(const nlohmann::json& fields, frame& into) {
    into = {fields.at("file"), fields.at("line"), fields.at("function"), fields.value("cell", ""),
            fields.value("text", "")};
}

void from_json(const nlohmann::json& fields, trace& into) {
    into = {fields.at("type"),
            fields.at("message"),
            fields.at("frames").get<stack>(),
            fields.value("earlier", std::vector<trace>{}),
            fields.value("earlier_is_cause", false),
            fields.value("members", std::vector<trace>{})};
}

void to_json(nlohmann::json& fields, const frame& from) {
    fields = {{"file", from.file},
              {"line", from.line},
              {"function", from.function},
              {"cell", from.cell},
              {"text", from.text}};
}

void to_json(nlohmann::json& fields, const trace& from) {
    fields = {{"type", from.type},
              {"message", from.message},
              {"frames", from.frames},
              {"earlier", from.earlier},
              {"earlier_is_cause", from.earlier_is_cause},
              {"members", from.members}};
}

stack parse_dump(std::string_view dump) {
    constexpr std::string_view opening = "  File \"";
    constexpr std::string_view middle = "\", line ";
    stack frames;
    bool blamed = false;
    for (const auto& line : split_lines(dump)) {
        if (line.find("(most recent call first)") != line.npos) {
            if (blamed && !frames.empty()) {
                break;
            }
            // The main thread is listed last.
            blamed = line.starts_with("Current thread");
            frames.clear();
        } else if (const auto at = line.rfind(middle);
                   line.starts_with(opening) && at != line.npos) {
            const auto name = line.find(" in ", at);
            frames.push_back({unescape(line.substr(opening.size(), at - opening.size())),
                              static_cast<int>(std::strtol(&line[at + middle.size()], nullptr, 10)),
                              name == line.npos ? "" : unescape(line.substr(name + 4)),
                              {},
                              {}});
        }
    }
    std::ranges::reverse(frames);
    return frames;
}

std::string render(const stack& frames) {
    constexpr std::size_t kept_at_each_end = 20;
    std::vector<std::pair<frame, std::size_t>> shown;
    for (const auto& at : frames) {
        if (!shown.empty() && shown.back().first == at) {
            ++shown.back().second;
        } else if (!is_plumbing(at)) {
            shown.emplace_back(at, 0);
        }
    }
    std::string text;
    for (std::size_t index = 0; index < shown.size(); ++index) {
        if (index == kept_at_each_end && shown.size() > 3 * kept_at_each_end) {
            index = shown.size() - kept_at_each_end;
            text += fmt::format("    [... {} more frames]\n\n", index - kept_at_each_end);
        }
        text += render_frame(shown[index].first) + "\n";
        if (shown[index].second > 0) {
            text += fmt::format("    [... this frame {} more times]\n\n", shown[index].second);
        }
    }
    return text;
}

std::string render(const trace& error) {
    std::string text;
    for (const auto& earlier : error.earlier) {
        text = render(earlier) +
               (error.earlier_is_cause
                    ? "\nThe above exception was the direct cause of the following exception:\n\n"
                    : "\nDuring handling of the above exception, another exception occurred:\n\n");
    }
    if (const auto frames = render(error.frames); !frames.empty()) {
        constexpr std::string_view title = "Traceback (most recent call last)";
        const auto used = std::min(error.type.size() + title.size(), width - 1);
        text += fmt::format("{}{}{}\n{}", bold(error.type), std::string(width - used, ' '), title,
                            frames);
    }
    text += bold(error.type) + (error.message.empty() ? "" : ": ") + error.message + "\n";
    for (std::size_t index = 0; index < error.members.size(); ++index) {
        text += fmt::format("  +-- {} of {}\n{}", index + 1, error.members.size(),
                            indent(render(error.members[index])));
    }
    return text;
}

std::string place_of(const stack& frames) {
    const auto at = users_frame(frames);
    if (at == frames.end()) {
        return {};
    }
    if (const auto run = extract::line_map::beside(at->file).run_at(at->line)) {
        return fmt::format("{} line {}", run->cell, at->line + run->cell_line - run->line);
    }
    return at->cell.empty() ? fmt::format("{}:{}", at->file, at->line)
                            : fmt::format("{} line {}", at->cell, at->line);
}

std::string whereabouts(const stack& frames) {
    const auto own = users_frame(frames);
    if (own == frames.end()) {
        return "not in your code";
    }
    const auto is_named = [](const frame& at) {
        return !is_plumbing(at) && !at.function.starts_with('_') && at.function != "wrapper" &&
               at.function != "decorate_context" && at.function != "inner";
    };
    auto call = std::find_if(std::next(own), frames.end(), [&](const frame& at) {
        return is_named(at) && file_of(at).ends_with("/distributed_c10d.py");
    });
    call = call != frames.end() ? call : std::find_if(std::next(own), frames.end(), is_named);
    return (call != frames.end() ? "in " + call->function + " at " : "at ") + place_of(frames);
}

stack users_frame_of(const stack& frames) {
    const auto own = users_frame(frames);
    return own == frames.end() ? frames : stack{*own};
}

bool waits_for_peers(const stack& frames) {
    const auto own = users_frame(frames);
    return std::any_of(own, frames.end(), [](const frame& at) {
        return file_of(at).find("/torch/distributed/") != std::string::npos ||
               at.file == unfinished_collective ||
               (file_of(at).ends_with("/parallel/distributed.py") && at.function != "forward" &&
                at.function != "_run_ddp_forward") ||
               at.function == "_engine_run_backward";
    });
}

} // namespace xspawn::diagnose
