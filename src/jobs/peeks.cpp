#include "jobs/peeks.hpp"

#include "os/files.hpp"

namespace xspawn::jobs {
namespace {

namespace fs = std::filesystem;

void write_if_possible(const fs::path& path, const std::string& bytes) try {
    fs::create_directory(path.parent_path());
    os::replace_file(path, bytes);
} catch (const std::system_error&) { // NOLINT
}

} // namespace

peek_folder::texts peek_folder::questions() const {
    texts found;
    std::error_code missing;
    for (const auto& each : fs::directory_iterator(m_path, missing)) {
        if (each.path().extension() == ".ask") {
            found[each.path().stem().string()] = os::read_file(each.path());
        }
    }
    return found;
}

void peek_folder::answer(const std::string& id, int rank, const std::string& bytes) const {
    if (questions().contains(id)) {
        write_if_possible(m_path / (id + "." + std::to_string(rank)), bytes);
    }
}

peek_folder::texts peek_folder::exchange(const texts& open, int rank) {
    std::error_code ignored;
    for (const auto& [id, expression] : m_asked) {
        if (!open.contains(id)) {
            fs::remove(m_path / (id + ".ask"), ignored);
        }
    }
    texts answers;
    for (const auto& [id, expression] : open) {
        if (!m_asked.contains(id)) {
            write_if_possible(m_path / (id + ".ask"), expression);
        }
        if (const auto file = m_path / (id + "." + std::to_string(rank));
            fs::exists(file, ignored)) {
            answers[id] = os::read_file(file);
            fs::remove(file, ignored);
        }
    }
    m_asked = open;
    return answers;
}

} // namespace xspawn::jobs
