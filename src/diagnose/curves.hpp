// What workers have reported with xspawn.report, as one chart for each name. However many points
// come, it keeps and draws a bounded number: neighbours are merged into their lowest and highest.
#pragma once

#include "base/messages.hpp"

namespace xspawn::diagnose {

// Names with their numbers, in the caller's order. NaN and infinities are "nan", "inf" and "-inf".
using metric_values = std::vector<std::pair<std::string, json>>;

double number_in(const json& value);
// "step 12, loss 0.25"
std::string as_text(const metric_values& values);

class curves {
public:
    void add(const std::string& speaker, const metric_values& values);
    // The data of a Jupyter display. The picture has a ground of its own, so it suits any theme.
    json draw() const;

    struct point {
        double x = 0;
        double y = 0;
    };
    struct bucket {
        point low;
        point high;
    };
    struct series {
        void add(point at);

        std::string speaker;
        std::vector<bucket> buckets;
        std::size_t bucket_size = 1;
        std::size_t in_last_bucket = 0;
        std::size_t count = 0;
        point last;
        std::size_t gaps = 0; // Values that are not finite.
        point first_gap;
    };
    struct chart {
        std::string name;
        std::string x_name;
        std::vector<series> lines;
    };

private:
    std::vector<chart> m_charts;
    bool m_leaves_out = false;
};

} // namespace xspawn::diagnose
