// Notebook files, as people and their tools save them. This is the one place that reads one.
#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <optional>

namespace xspawn::cli {

using json = nlohmann::json;

constexpr std::uintmax_t largest_notebook = std::uintmax_t{256} << 20U;

// As nbformat 4, with each source as one string with \n line ends, and no outputs. Throws
// std::runtime_error with the file's name and the cause.
json read_notebook(const std::filesystem::path& path);
json parse_notebook(std::string bytes);
// The file that was there is replaced only by a whole one.
void write_notebook(const std::filesystem::path& path, const json& notebook);

// Gathers a kernel's messages into the outputs of a notebook's cells.
class output_recorder {
public:
    explicit output_recorder(json& cells) : m_cells(cells) {}
    void record(std::size_t cell, const std::string& type, json content);
    // Drops what only a live front end needs.
    void finish();

private:
    json& m_cells;
    std::optional<std::size_t> m_clears_next;
};

} // namespace xspawn::cli
