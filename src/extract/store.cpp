#include "extract/store.hpp"

#include "base/digest.hpp"
#include "os/files.hpp"
#include "os/folder.hpp"
#include "os/process.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace xspawn::extract {
namespace fs = std::filesystem;

stored_value::stored_value(std::string path, std::string digest, std::size_t size)
    : m_path(std::move(path)), m_digest(std::move(digest)), m_size(size), m_creator(os::own_pid()) {
    try {
        m_content.emplace(m_path);
    } catch (const std::system_error&) { // NOLINT: it is usable all the same.
    }
}

void stored_value::mend() {
    if (std::error_code ignored; m_content && !fs::exists(m_path, ignored)) {
        os::write_file(m_path, {m_content->bytes().data(), m_size});
        m_content.emplace(m_path);
    }
}

stored_value::~stored_value() {
    if (os::own_pid() == m_creator) {
        m_content.reset();
        os::remove_when_free(m_path);
    }
}

value_store::value_store(std::vector<fs::path> folders)
    : m_folders(std::move(folders)),
      m_prefix(fmt::format("value-{}-{}-", os::own_pid(), random_id().substr(0, 8))) {}

std::shared_ptr<stored_value> value_store::put(std::string_view data, std::size_t limit) {
    const auto key = digest(data);
    const std::scoped_lock lock(m_mutex);
    if (auto known = m_values[key].lock()) {
        return known;
    }
    auto value = std::make_shared<stored_value>(write(data, limit), key, data.size());
    m_values[key] = value;
    constexpr std::size_t writes_between_sweeps = 1024;
    if (m_written % writes_between_sweeps == 0) {
        std::erase_if(m_values, [](const auto& entry) { return entry.second.expired(); });
    }
    return value;
}

void value_store::mend() {
    const std::scoped_lock lock(m_mutex);
    os::remove_when_free();
    std::ranges::for_each(m_folders, os::restore_private_folder);
    for (const auto& [key, weak] : m_values) {
        if (const auto value = weak.lock()) {
            value->mend();
        }
    }
}

std::size_t value_store::bytes_in(const fs::path& folder) const {
    std::size_t total = 0;
    for (const auto& [key, weak] : m_values) {
        const auto value = weak.lock();
        total += value && fs::path(value->path()).parent_path() == folder ? value->size() : 0;
    }
    return total;
}

std::string value_store::write(std::string_view data, std::size_t limit) {
    const auto name = m_prefix + std::to_string(++m_written);
    auto failure = std::make_error_code(std::errc::no_space_on_device);
    for (const auto& folder : m_folders) {
        std::error_code unknown;
        const auto room = fs::space(folder, unknown).available;
        if (&folder != &m_folders.back() &&
            (unknown || data.size() > room / 2 ||
             (limit > 0 && bytes_in(folder) + data.size() > limit))) {
            continue;
        }
        try {
            os::write_file(folder / name, data);
            return (folder / name).string();
        } catch (const std::system_error& error) {
            failure = error.code();
            if (failure == std::errc::too_many_files_open) {
                throw;
            }
        }
    }
    throw std::system_error(
        failure, fmt::format("xspawn cannot store {} bytes for its workers, in shared memory or in "
                             "{}. Free some space, or start Jupyter with TMPDIR (on Windows, TMP) "
                             "set to a larger disk",
                             data.size(), m_folders.back().string()));
}

} // namespace xspawn::extract
