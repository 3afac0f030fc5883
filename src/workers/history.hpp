// What a worker did when, in a fixed space, so that it fits on the status page. When that is full,
// the shortest spans are merged into their neighbours; the totals for the latest cell stay exact.
// One process writes. Others may read at any time, and then risk only a smudged picture.
#pragma once

#include "diagnose/timeline.hpp"

namespace xspawn::workers {

class history {
public:
    void mark(diagnose::phase what, std::int64_t cell);
    // As of now. The label is the caller's to fill in.
    diagnose::track read() const;

private:
    void thin_out();

    std::size_t m_count;
    diagnose::phase_totals m_totals;
    std::array<diagnose::mark, 1024> m_marks;
};

} // namespace xspawn::workers
