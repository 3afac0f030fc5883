// What workers have reported with xspawn.report, as one chart for each name. However many points
// come, it keeps and draws a bounded number: neighbours are merged into their lowest and highest.
#pragma once

#include "diagnose/step_axis.hpp"

namespace xspawn::diagnose {

// "step 12, loss 0.25"
std::string as_text(const metric_values& values);

// The item of a map that a report is about.
struct reported_item {
    std::int64_t index = 0;
    std::string title;
    int rank = 0; // Of the reporter, if the item is a launch.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(reported_item, index, title, rank)

class curves {
public:
    struct point {
        double x = 0;
        double y = 0;
    };

    // `run` is named above each chart. `lines_are` is what the lines stand for, in the plural.
    explicit curves(std::string run = "", std::size_t most_lines = 8,
                    std::string lines_are = "workers");

    // The points of a later attempt replace those that the earlier ones had from there on.
    void add(const std::string& speaker, const metric_values& values, int attempt = 0);
    // Each item has one line, which shows the lowest of its ranks that reports the name.
    void add(const reported_item& item, const metric_values& values, int attempt);
    // For a point whose place is known already.
    void add(const std::string& speaker, const std::string& name, const std::string& x_name,
             point at);
    // The data of a Jupyter display. The picture has a ground of its own, so it suits any theme.
    json draw() const;

    struct bucket {
        point low;
        point high;
    };
    struct series {
        void add(point at);
        void drop_from(double x);

        std::string speaker;
        std::vector<bucket> buckets;
        std::size_t bucket_size = 1;
        std::size_t in_last_bucket = 0;
        point last;
        std::size_t gaps = 0; // Values that are not finite.
        point first_gap;
        step_axis axis;
        int attempt = 0;
        std::optional<int> rank;
    };
    struct chart {
        std::string name;
        std::string x_name;
        std::vector<series> lines;
    };

private:
    void add_report(const std::string& speaker, int rank, const metric_values& values, int attempt);
    // Both are null if there is no room for the line.
    std::pair<chart*, series*> line_for(const std::string& name, const std::string& speaker);

    std::string m_run;
    std::size_t m_most_lines;
    std::string m_lines_are;
    std::vector<chart> m_charts;
    bool m_leaves_out = false;
};

} // namespace xspawn::diagnose
