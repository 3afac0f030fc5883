// The folder through which Job.peek talks to ranks. The asker writes an expression to ID.ask, and
// rank N answers in ID.N; see xspawn/_ranks/peeks.py.
//
// The ranks of a hosted job use the job's own folder. An agent keeps such a folder for its rank,
// and it and the supervisor carry questions and answers between the two. Nothing here throws: a
// peek that cannot be passed on times out.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace xspawn::jobs {

class peek_folder {
public:
    using texts = std::map<std::string, std::string>; // By the question's id.

    explicit peek_folder(const std::filesystem::path& parent) : m_path(parent / "peeks") {}

    const std::filesystem::path& path() const { return m_path; }

    // For the supervisor.
    texts questions() const;
    void answer(const std::string& id, int rank, const std::string& bytes) const;

    // For an agent: makes these the open questions, and returns the answers that are new.
    texts exchange(const texts& open, int rank);

private:
    std::filesystem::path m_path;
    texts m_asked;
};

} // namespace xspawn::jobs
