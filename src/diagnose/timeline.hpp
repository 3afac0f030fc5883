// A picture of when each worker of one cell started, loaded, worked, waited and idled.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace xspawn::diagnose {

enum class phase : int { starting, loading, working, collective, data, idle };
constexpr std::size_t phase_count = 6;
using phase_totals = std::array<std::int64_t, phase_count>;

// The start of a phase, in monotonic nanoseconds.
struct mark {
    std::int64_t time;
    std::int64_t cell;
    phase what;
};

struct track {
    std::string label;
    std::vector<mark> marks; // Not empty. The last is idle.
    phase_totals totals{};
    bool has_ended = false; // Otherwise it idles on after its last mark.
};

std::string timeline_text(const std::vector<track>& tracks);
std::string timeline_html(const std::vector<track>& tracks);
// For tracks that have no marks.
std::string totals_text(const std::vector<track>& tracks);

} // namespace xspawn::diagnose
