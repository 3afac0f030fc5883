// A picture of when each worker of one cell started, loaded, worked and idled.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace xspawn::diagnose {

enum class phase : int { starting, loading, working, idle };
constexpr std::size_t phase_count = 4;

// The start of a phase, in monotonic nanoseconds.
struct mark {
    std::int64_t time;
    std::int64_t cell;
    phase what;
};

struct track {
    std::string label;
    std::vector<mark> marks; // Not empty. The last is idle.
    std::array<std::int64_t, phase_count> totals{};
    bool has_ended = false; // Otherwise it idles on after its last mark.
};

std::string timeline_text(const std::vector<track>& tracks);
// Inline SVG, in the page's own text colour.
std::string timeline_html(const std::vector<track>& tracks);

} // namespace xspawn::diagnose
