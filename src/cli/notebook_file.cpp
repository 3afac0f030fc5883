#include "cli/notebook_file.hpp"

#include "diagnose/style.hpp"
#include "extract/digest.hpp"
#include "os/files.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace xspawn::cli {
namespace fs = std::filesystem;
namespace {

constexpr int deepest = 200;

bool is_high_surrogate(unsigned long unit) {
    return unit >= 0xD800 && unit < 0xDC00;
}

bool is_low_surrogate(unsigned long unit) {
    return unit >= 0xDC00 && unit < 0xE000;
}

// Windows PowerShell writes UTF-16. All that is not ASCII is inside strings, so escapes will do.
std::string without_utf16(std::string bytes) {
    if (bytes.starts_with("\xEF\xBB\xBF")) {
        return bytes.substr(3);
    }
    const bool has_mark = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
    if (bytes.size() < 2 || !(has_mark || (bytes[0] == '\0') != (bytes[1] == '\0'))) {
        return bytes;
    }
    const std::size_t high = bytes[0] == '\xFE' || bytes[0] == '\0' ? 0 : 1;
    std::string text;
    for (std::size_t at = has_mark ? 2 : 0; at + 1 < bytes.size(); at += 2) {
        const unsigned unit = (static_cast<unsigned char>(bytes[at + high]) * 256U) +
                              static_cast<unsigned char>(bytes[at + 1 - high]);
        text +=
            unit < 0x80 ? std::string(1, static_cast<char>(unit)) : fmt::format("\\u{:04x}", unit);
    }
    return text;
}

// Python writes NaN, Infinity and half surrogate pairs into outputs, and JSON has none of them.
void mend_pythons_json(std::string& text) {
    const auto unit_at = [&](std::size_t at) {
        return at < text.size() && text.compare(at, 2, "\\u") == 0
                   ? std::strtoul(text.substr(at + 2, 4).c_str(), nullptr, 16)
                   : 0;
    };
    bool in_string = false;
    int depth = 0;
    for (std::size_t at = 0; at < text.size(); ++at) {
        const char letter = text[at];
        if (in_string && letter == '\\') {
            const auto unit = unit_at(at);
            if (is_high_surrogate(unit) && is_low_surrogate(unit_at(at + 6))) {
                at += 6;
            } else if (is_high_surrogate(unit) || is_low_surrogate(unit)) {
                text.replace(at + 2, 4, "fffd");
            }
            ++at;
        } else if (letter == '"') {
            in_string = !in_string;
        } else if (in_string) {
            continue;
        } else if (letter == 'N' && text.compare(at, 3, "NaN") == 0) {
            text.replace(at, 3, "0.0");
        } else if (letter == 'I' && text.compare(at, 8, "Infinity") == 0) {
            text.replace(at, 8, "1.0e+308");
        } else if (depth += (letter == '[' || letter == '{') - (letter == ']' || letter == '}');
                   depth > deepest) {
            throw std::runtime_error(fmt::format("is nested more than {} levels deep", deepest));
        }
    }
}

[[noreturn]] void explain(const std::string& text, const json::parse_error& error) {
    const auto start = text.find_first_not_of(" \t\r\n");
    const auto before = std::string_view(text).substr(0, error.byte - 1);
    const auto line = 1 + std::ranges::count(before, '\n');
    std::string why = error.what();
    if (start == text.npos) {
        why = "is empty";
    } else if (text.starts_with("version https://git-lfs")) {
        why = "is a Git LFS pointer; fetch the notebook with `git lfs pull`";
    } else if (text[start] == '<' && !text.starts_with("<<<<<<<")) {
        why = "is a web page; download the raw notebook instead";
    } else if (text.starts_with("<<<<<<< ") || text.find("\n<<<<<<< ") != text.npos) {
        why = fmt::format("has the markers of a merge conflict at line {}", line);
    } else if (text[start] != '{') {
        why = "is not a notebook: it does not hold a JSON object";
    } else if (error.byte > text.size()) {
        why = fmt::format("is cut off: it ends at line {}, in the middle of its JSON", line);
    } else if (why.find("UTF-8") != why.npos) {
        why = fmt::format("is not UTF-8 at line {}; save it again in that encoding", line);
    } else {
        why = why.substr(why.find(" - ") + 3);
        why = fmt::format("is not valid JSON at line {}: {}", line,
                          why.substr(0, why.find("; last read")));
    }
    throw std::runtime_error(why);
}

// Format 2 has lines without their ends.
std::string source_text(const json& source, std::size_t number, bool lacks_ends) {
    std::string joined;
    for (const auto& part : source.is_array() ? source : json::array({source})) {
        if (!part.is_string()) {
            throw std::runtime_error(fmt::format("has no text as the source of cell {}", number));
        }
        joined += part.get<std::string>() + (lacks_ends && source.is_array() ? "\n" : "");
    }
    std::string text;
    for (std::size_t at = 0; at < joined.size(); ++at) {
        if (joined.compare(at, 2, "\r\n") != 0) {
            text += joined[at] == '\r' ? '\n' : joined[at];
        }
    }
    return text;
}

json modern_cell(json old, std::size_t number, int version) {
    if (!old.is_object() || !old["cell_type"].is_string()) {
        throw std::runtime_error(fmt::format("has no cell_type in cell {}", number));
    }
    std::string type = old["cell_type"];
    const auto* key = old.contains("source") ? "source" : "input";
    auto source = source_text(old.contains(key) || type == "code" ? old[key] : json(""), number,
                              version == 2);
    if (type == "heading") {
        const int level = old["level"].is_number() ? old["level"].get<int>() : 1;
        source = std::string(static_cast<std::size_t>(std::clamp(level, 1, 6)), '#') + " " + source;
    }
    if (type == "heading" || type == "html" || type == "plaintext") {
        type = type == "plaintext" ? "raw" : "markdown";
    } else if (type != "code" && type != "markdown" && type != "raw") {
        throw std::runtime_error(
            fmt::format("has the unknown cell_type '{}' in cell {}", type, number));
    }
    json cell{
        {"cell_type", type},
        {"id", old["id"].is_string() ? old["id"] : json(extract::random_token().substr(0, 8))},
        {"metadata", old["metadata"].is_object() ? old["metadata"] : json::object()},
        {"source", source}};
    if (type == "code") {
        cell.update({{"execution_count", nullptr}, {"outputs", json::array()}});
    } else if (old.contains("attachments")) {
        cell["attachments"] = old["attachments"];
    }
    return cell;
}

void require_python(const json& metadata) {
    for (const auto* path : {"/kernelspec/language", "/language_info/name"}) {
        const json::json_pointer at(path);
        auto language = metadata.contains(at) && metadata[at].is_string()
                            ? metadata[at].get<std::string>()
                            : "";
        if (!language.empty() && language.find("ython") == language.npos && language != "PYTHON") {
            throw std::runtime_error("is written in " + language + ", and xspawn runs Python");
        }
    }
}

} // namespace

json parse_notebook(std::string bytes) {
    auto text = without_utf16(std::move(bytes));
    mend_pythons_json(text);
    json old;
    try {
        old = json::parse(text);
    } catch (const json::parse_error& error) {
        explain(text, error);
    }
    if (!old.is_object() || !(old["cells"].is_array() || old["worksheets"].is_array())) {
        throw std::runtime_error("is JSON, but no notebook: it has no list of cells");
    }
    const int version = old["nbformat"].is_number() ? old["nbformat"].get<int>() : 4;
    if (version > 4) {
        throw std::runtime_error(fmt::format("has the format {}; xspawn reads up to 4", version));
    }
    auto metadata = old["metadata"].is_object() ? old["metadata"] : json::object();
    require_python(metadata);
    metadata.erase("widgets"); // The state of outputs that are gone.
    auto sheets = old["cells"].is_array() ? json::array() : std::move(old["worksheets"]);
    if (old["cells"].is_array()) {
        sheets.push_back({{"cells", std::move(old["cells"])}});
    }
    auto cells = json::array();
    for (auto& sheet : sheets) {
        if (!sheet.is_object() || !sheet["cells"].is_array()) {
            throw std::runtime_error("has a worksheet with no list of cells");
        }
        for (auto& cell : sheet["cells"]) {
            cells.push_back(modern_cell(std::move(cell), cells.size() + 1, version));
        }
    }
    return {{"cells", std::move(cells)},
            {"metadata", metadata},
            {"nbformat", 4},
            {"nbformat_minor", 5}};
}

json read_notebook(const fs::path& path) try {
    std::error_code error;
    const auto size = fs::file_size(path, error);
    if (error) {
        throw std::runtime_error("cannot be read: " + error.message());
    }
    if (size > largest_notebook) {
        throw std::runtime_error(fmt::format(
            "has {}, and the limit is {}. Clear its outputs: jupyter nbconvert --clear-output",
            diagnose::byte_size(size), diagnose::byte_size(largest_notebook)));
    }
    auto bytes = os::read_file(path);
    if (bytes.empty() && size > 0) {
        throw std::runtime_error("cannot be read: check its permissions");
    }
    return parse_notebook(std::move(bytes));
} catch (const std::exception& error) {
    throw std::runtime_error(path.string() + " " + error.what());
}

void write_notebook(const fs::path& path, const json& notebook) {
    const auto text = notebook.dump(1, ' ', false, json::error_handler_t::replace) + "\n";
    if (fs::exists(path) && !fs::is_regular_file(path)) {
        os::write_all(os::open_to_append(path).get(), text);
        return;
    }
    const auto target = fs::weakly_canonical(path);
    const auto draft = target.string() + "." + extract::random_token().substr(0, 8);
    os::write_file(draft, text);
    if (fs::exists(target)) {
        fs::permissions(draft, fs::status(target).permissions());
    }
    fs::rename(draft, target);
}

void output_recorder::record(std::size_t cell, const std::string& type, json content) {
    auto& outputs = m_cells[cell]["outputs"];
    if (content.contains("execution_count")) {
        m_cells[cell]["execution_count"] = content["execution_count"];
    }
    if (type == "clear_output" && content.value("wait", false)) {
        m_clears_next = cell;
    } else if (type == "clear_output") {
        outputs.clear();
    } else if (type == "update_display_data") {
        for (auto& each : m_cells) {
            for (auto& output : each.contains("outputs") ? each["outputs"] : outputs) {
                if (output.value("transient", json()) == content["transient"]) {
                    output.update({{"data", content["data"]}, {"metadata", content["metadata"]}});
                }
            }
        }
    } else if (type == "stream" || type == "display_data" || type == "execute_result" ||
               type == "error") {
        if (std::exchange(m_clears_next, std::nullopt) == cell) {
            outputs.clear();
        }
        if (type == "stream" && !outputs.empty() &&
            outputs.back().value("name", json()) == content["name"]) {
            outputs.back()["text"].get_ref<std::string&>() += content["text"].get<std::string>();
        } else {
            content["output_type"] = type;
            outputs.push_back(std::move(content));
        }
    }
}

void output_recorder::finish() {
    for (auto& cell : m_cells) {
        if (cell.contains("outputs")) {
            auto& outputs = cell["outputs"].get_ref<json::array_t&>();
            std::erase_if(outputs, [](const json& each) {
                return each.contains("data") && each["data"].empty();
            });
            for (auto& output : outputs) {
                output.erase("transient");
            }
        }
    }
}

} // namespace xspawn::cli
