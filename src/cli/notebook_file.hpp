// Notebook files: reading one, and writing it back with the outputs of a run.
#pragma once

#include "base/messages.hpp"
#include "cli/installation.hpp"

namespace xspawn::cli {

// As xspawn/_programs/read_notebook.py gives it. Throws std::runtime_error with the cause.
json read_notebook(const installation& own, const fs::path& path);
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
