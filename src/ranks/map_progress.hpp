// The one line that says how far a map has got. Passive, and told the time.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>

namespace xspawn::ranks {

struct map_counts {
    std::int64_t done = 0; // It includes those that failed and those that were reused.
    std::int64_t failed = 0;
    std::optional<std::int64_t> total;
};

// Of the items that are running, the one that began first.
struct oldest_item {
    std::int64_t index = 0;
    std::string description;
    double seconds = 0;
};

class map_progress {
public:
    map_progress(std::int64_t done_at_start, double now);

    // For example, "120 of 3000 done, 2 failed | 41/s | 1 min 10 s left | item 17 has run for 9 s".
    std::string line(const map_counts& counts, const std::optional<oldest_item>& oldest,
                     double now);

private:
    struct sample {
        double time = 0;
        std::int64_t done = 0;
    };

    // Items in a second, over the recent past.
    double rate(std::int64_t done, double now);

    std::deque<sample> m_samples;
};

} // namespace xspawn::ranks
