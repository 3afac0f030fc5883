// The value store: each distinct run of bytes is written once, to a file that workers map
// copy-on-write. Files are written with write(), never through a mapping, so a full file system is
// an error here and never a SIGBUS there. Thread-safe.
#pragma once

#include "os/mapping.hpp"

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

namespace xspawn::extract {

// The file lasts as long as this does. A worker's mapping outlives both.
class stored_value {
public:
    stored_value(std::string path, std::string digest, std::size_t size);
    stored_value(const stored_value&) = delete;
    stored_value& operator=(const stored_value&) = delete;
    ~stored_value();

    const std::string& path() const { return m_path; }
    const std::string& digest() const { return m_digest; }
    std::size_t size() const { return m_size; }
    void mend();

private:
    std::string m_path;
    std::string m_digest;
    std::size_t m_size;
    int m_creator;
    std::optional<os::mapping> m_content; // Never touched, unless the file has to be written again.
};

class value_store {
public:
    // A value goes to the first folder that it leaves at least half as free as it was, or else to
    // the last. Shared memory comes first, and others need room there too.
    explicit value_store(std::vector<std::filesystem::path> folders);

    // With a `limit`, a folder other than the last holds no more than so many bytes of this store.
    std::shared_ptr<stored_value> put(std::string_view data, std::size_t limit = 0);
    // Writes again what a cleaner of temporary files has removed.
    void mend();

private:
    std::string write(std::string_view data, std::size_t limit);
    std::size_t bytes_in(const std::filesystem::path& folder) const;

    std::vector<std::filesystem::path> m_folders;
    std::string m_prefix;
    std::mutex m_mutex;
    std::size_t m_written = 0;
    std::unordered_map<std::string, std::weak_ptr<stored_value>> m_values;
};

} // namespace xspawn::extract
