// A job's journal: its output, in order. It is only ever appended to.
//
// Each line is a JSON object. The first is {"version": 1}; the others are
//   {"time": SECONDS, "rank": N, "label": "rank N", "type": TYPE, "content": CONTENT}
// with the type and content of a Jupyter output message. xspawn's own notices have rank -1.
// The type "metrics" has {"attempt": N, "rows": [[SECONDS, [[NAME, NUMBER], ...]], ...]}; see
// diagnose/step_axis.hpp. Older journals have no "attempt". In a map it also has "item", which is a
// diagnose::reported_item. A line counts once its newline is
// there, and a damaged one is passed over, so a journal that was cut at any byte still opens.
#pragma once

#include "base/time.hpp"
#include "diagnose/curves.hpp"
#include "jobs/patient_file.hpp"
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
int attempt_in(const entry& what);
std::optional<diagnose::reported_item> item_in(const entry& what);
// Who made the reports in it: a worker, or a rank of one of a map's items.
std::string reporter_of(const entry& what);

class journal_writer {
public:
    // It goes on with a journal that is there already.
    explicit journal_writer(const std::string& path);

    // On a full disk the entry waits in memory. Past a limit it is lost, and metrics go last.
    void append(const entry& what);
    void notice(const std::string& text);
    bool has_lost_entries() const { return m_has_lost; }
    patient_file& file() { return m_file; }
    // For each name, the mean of the values that each worker reported last; for "step" and "epoch",
    // the highest. It so does not depend on who wrote last.
    diagnose::metric_values latest_metrics() const;

private:
    struct last_values {
        std::string name;
        std::map<std::string, json> by_label;
    };

    void note_latest(const entry& what);

    patient_file m_file;
    std::vector<last_values> m_latest;
    bool m_has_lost = false;
};

class journal_reader {
public:
    explicit journal_reader(std::string path) : m_path(std::move(path)) {}

    // The next entries, a few megabytes at a time.
    std::vector<entry> read();
    // The entries that these further bytes complete.
    std::vector<entry> parse(std::string_view bytes);
    bool is_at_end() const { return m_is_at_end; }

private:
    std::string m_path;
    std::size_t m_offset = 0;
    std::string m_unfinished;
    bool m_is_at_end = false;
};

} // namespace xspawn::jobs
