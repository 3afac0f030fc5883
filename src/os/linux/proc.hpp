// Reading the files of /proc.
#pragma once

#include "os/descriptor.hpp"

#include <cstdlib>
#include <iterator>
#include <sstream>

namespace xspawn::os {
namespace fs = std::filesystem;

inline std::string proc_file(int pid, const char* name) {
    return read_file("/proc/" + std::to_string(pid) + "/" + name);
}

inline std::vector<int> numbers_in(const char* folder) {
    std::vector<int> numbers;
    std::error_code error;
    for (fs::directory_iterator at(folder, error); !error && at != fs::directory_iterator();
         at.increment(error)) {
        const auto name = at->path().filename().string();
        if (name.find_first_not_of("0123456789") == std::string::npos) {
            numbers.push_back(std::stoi(name));
        }
    }
    return numbers;
}

// The rest of the first line that holds `key`.
inline std::optional<std::string> after(const std::string& text, std::string_view key) {
    const auto at = text.find(key);
    if (at == std::string::npos) {
        return std::nullopt;
    }
    const auto start = at + key.size();
    return text.substr(start, text.find('\n', start) - start);
}

inline std::uint64_t number(const std::string& text) {
    return std::strtoull(text.c_str(), nullptr, 10);
}

// The words after the name.
inline std::vector<std::string> fields_of(const std::string& stat) {
    std::istringstream stream(stat.substr(stat.rfind(')') + 1));
    return {std::istream_iterator<std::string>(stream), {}};
}

} // namespace xspawn::os
