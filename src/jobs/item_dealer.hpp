// A map's items, as its supervisor sees them: which are still to be dealt out to the ranks, and
// what has come back. Each rank runs the items that it has claimed on workers of its own, and sees
// to retries and timeouts there. Passive, and told the time.
#pragma once

#include "jobs/job.hpp"
#include "jobs/map_report.hpp"
#include "ranks/map_progress.hpp"

namespace xspawn::jobs {

class item_dealer {
public:
    explicit item_dealer(const job& work);

    // All the items that have no result are dealt out again.
    void begin_attempt(double now);
    // The indexes of at most `wanted` items. There are none once all have been dealt out.
    std::vector<std::int64_t> deal(std::size_t wanted);
    // A rank's records come in pieces, and are stored when the last has come. The first record
    // has the rank's new uses (xspawn/_maps/uses.py), and its index is their offset among all of
    // that rank's. A result may be reused only if every use before it is on disk.
    void keep(int rank, std::string_view piece, bool is_last);
    void note_oldest(int rank, std::optional<ranks::oldest_item> oldest);
    std::string progress_line(double now);

    outcome conclude(const outcome& of_ranks);
    // Returns whether all is on disk.
    bool catch_up();

private:
    enum class ending : std::uint8_t { none, failure, result };

    // Returns whether they go on where the rank's last ones ended, and have been saved.
    bool keep_uses(int rank, const item_record& record);

    item_writer m_writer;
    patient_file m_uses;
    std::map<int, std::int64_t> m_bytes_of_uses; // By rank.
    std::size_t m_world;
    std::deque<std::int64_t> m_waiting;
    std::vector<ending> m_endings; // By index.
    ranks::map_counts m_counts;
    ranks::map_progress m_progress{0, 0};
    std::map<int, std::string> m_unfinished; // By rank.
    std::map<int, std::optional<ranks::oldest_item>> m_oldest;
};

} // namespace xspawn::jobs
