#include "cli/notebook_file.hpp"

#include "base/digest.hpp"
#include "cli/exact_json.hpp"
#include "os/files.hpp"
#include "os/program.hpp"

namespace xspawn::cli {

json read_notebook(const installation& own, const fs::path& path) {
    const auto [code, text] =
        os::run_briefly({own.python, "-P", "-m", "xspawn._programs.read_notebook", path.string()},
                        std::chrono::minutes(2));
    if (code != 0) {
        throw std::runtime_error(path.string() + " " + text.substr(0, text.rfind('\n')));
    }
    return parse_exactly(text.substr(text.rfind("\n{") + 1));
}

void write_notebook(const fs::path& path, const json& notebook) {
    const auto text = dump_exactly(notebook, 1) + "\n";
    if (fs::exists(path) && !fs::is_regular_file(path)) {
        os::write_all(os::open_to_append(path).get(), text);
        return;
    }
    const auto target = fs::weakly_canonical(path);
    const auto draft = target.string() + "." + random_id().substr(0, 8);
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
