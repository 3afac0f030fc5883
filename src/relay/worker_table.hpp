// All of a session's workers, and the policy for their failures: which are printed, and when.
//
// A failure is printed unless its worker is is_awaited, which means that some call is waiting to
// raise it. It is held for a moment first, so that its peers' failures can be folded into the
// report.
#pragma once

#include "relay/controls.hpp"
#include "relay/pipe_reader.hpp"
#include "workers/worker.hpp"

#include <memory>

namespace xspawn::relay {

using workers::clock;

struct worker_entry {
    workers::worker process;
    std::unique_ptr<pipe_reader> output;
    bool is_awaited = false;
    bool reported = false;
    bool is_drained = false; // Its last output has been taken.
    bool forgotten = false;  // Its owner will not ask about it again.
    bool probed_for_peer = false;
    std::optional<clock::time_point> failed_at;
    std::map<std::string, std::size_t> gpu_memory;
    relay::controls controls;
    std::vector<os::descriptor> for_heir; // Copies of its channels, if its cell has an heir.
};

class worker_table {
public:
    using entries = std::map<int, std::unique_ptr<worker_entry>>;
    using printer = std::function<void(cell_id, std::string)>;

    worker_entry& add(int id, workers::worker&& process, std::unique_ptr<pipe_reader> output);
    void remove(int id) { m_entries.erase(id); }
    entries::iterator begin() { return m_entries.begin(); }
    entries::iterator end() { return m_entries.end(); }
    // Those of `ids` that are still known.
    std::vector<worker_entry*> find(const std::vector<int>& ids);

    std::size_t count_alive() const;
    std::vector<worker_entry*> busy_for(cell_id cell);

    // Prints the failures that are due, or with `now` all.
    void print_failures(bool now, const printer& print);
    bool has_failures_waiting() const;
    // The failures of these workers, the first cause first. They count as reported.
    static std::vector<diagnose::failure> take_failures(const std::vector<worker_entry*>& group,
                                                        bool any_exit);
    // The first failure that was printed in or raised by a cell.
    const diagnose::failure* first_failure(cell_id cell) const;
    void remember(cell_id cell, const diagnose::failure& what);
    void remove_finished();

private:
    bool is_due(cell_id cell, const std::vector<worker_entry*>& failed);
    void print_cell(cell_id cell, const std::vector<worker_entry*>& failed, const printer& print);

    entries m_entries;
    std::map<cell_id, std::vector<diagnose::failure>> m_reported;
};

} // namespace xspawn::relay
