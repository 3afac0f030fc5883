// A job's journal: its output, in order. It is only ever appended to.
//
// Each line is a JSON object. The first is {"version": 1}; the others are
//   {"time": SECONDS, "rank": N, "label": "rank N", "type": TYPE, "content": CONTENT}
// with the type and content of a Jupyter output message. xspawn's own notices have rank -1.
// The type "metrics" has {"rows": [[SECONDS, [[NAME, NUMBER], ...]], ...]}; see
// diagnose/curves.hpp. A line counts once its newline is there, and a damaged one is passed over,
// so a journal that was cut at any byte still opens.
#pragma once

#include "base/time.hpp"
#include "diagnose/curves.hpp"
#include "os/descriptor.hpp"
#include "relay/sink.hpp"

namespace xspawn::jobs {

// For JSON that may hold any bytes.
std::string to_text(const json& value);

struct entry {
    int rank = -1;
    std::string label;
    std::string type;
    json content;
};

// Those of a "metrics" entry, each with its time. None if it is another entry, or damaged.
std::vector<std::pair<double, diagnose::metric_values>> metrics_in(const entry& what);

class journal_writer {
public:
    explicit journal_writer(const std::string& path);

    // A full disk costs the entry, and not the job.
    void append(const entry& what);
    void notice(const std::string& text);
    bool has_lost_entries() const { return m_has_lost; }
    const diagnose::metric_values& latest_metrics() const { return m_latest; }

private:
    os::descriptor m_file;
    diagnose::metric_values m_latest;
    bool m_is_torn = false;
    bool m_has_lost = false;
};

class journal_reader {
public:
    explicit journal_reader(std::string path) : m_path(std::move(path)) {}

    // The next entries, a few megabytes at a time.
    std::vector<entry> read();
    bool is_at_end() const { return m_is_at_end; }

private:
    std::string m_path;
    std::size_t m_offset = 0;
    std::string m_unfinished;
    bool m_is_at_end = false;
};

} // namespace xspawn::jobs
