// One cell's output, gathered between flushes into few messages: labelled where several workers
// speak, capped, and with all progress bars in one display that updates in place.
#pragma once

#include "diagnose/curves.hpp"
#include "diagnose/fork_frames.hpp"
#include "relay/output_cap.hpp"
#include "relay/pane.hpp"
#include "relay/sink.hpp"
#include "relay/warning_folder.hpp"

#include <chrono>
#include <cmath>
#include <map>
#include <set>

namespace xspawn::relay {

enum class stream { out, err };

struct speaker {
    int id = 0; // 0 is the kernel itself, and xspawn's reports: never labelled or capped.
    std::string label;
    bool has_peers = false;
};

// The number in "rank 1" or "rank 1/worker 2"; otherwise -1.
int rank_in(const std::string& label);

// Gets text, displays and "metrics" as they came, for a journal; see jobs/journal.hpp.
using recorder = std::function<void(const speaker&, const std::string& type, const json& content)>;

// One call of xspawn.report.
struct report {
    double time = 0;
    diagnose::metric_values values;
    std::string run; // The id of the launch that the worker belongs to, if it has one.
    int attempt = 0;
    std::optional<diagnose::reported_item> item;
};

struct output_options {
    bool labels = true;
    std::size_t cap = 2'500'000;  // Jupyter's default limit is 3 MB in any 3 seconds. 0 is none.
    std::filesystem::path folder; // The session's: logs go there, and extracted modules are there.
    diagnose::fork_frames forks;
};

class transcript {
public:
    transcript(cell_id cell, sink& to, const output_options& options);

    void write(const speaker& who, stream where, std::string text);
    // A display_data, update_display_data or clear_output message, or one of a comm or the
    // debugger.
    void show(const std::string& type, json content, const speaker& who = {});
    // Each run has charts of its own.
    void add_metrics(const speaker& who, const report& what);
    // With the id of a `run`, only that one's metrics are recorded. An empty recorder ends it.
    void record_with(recorder to, const std::string& run = "");
    // Says that all of this is one run's, and names it on the charts. One `is_beside_others` takes
    // the places for its panel, bars and charts now, so that they stay together.
    void belong_to(const std::string& run, bool is_beside_others);
    // From now on lines are labelled, even while only one of the cell's workers is at work.
    void expect_crowd() { m_expects_crowd = true; }
    // Whether a later flush has something to draw.
    bool has_curves_waiting() const;
    // Empty text takes the bar away.
    void draw_bar(const speaker& who, const std::string& bar, std::string text);
    // A map's line stands above the bars, and empty text takes it away. One that `gives_way` is
    // not shown while the cell draws a bar of its own, in a worker or with carriage returns.
    void draw_progress(const std::string& map, const std::string& text, bool gives_way);
    void remove_bars(const speaker& who);

    // `crowded` says that several workers are at work for this cell.
    void flush(bool crowded);
    // The same, with the tail of a flood.
    void conclude(bool crowded);
    std::size_t bytes_waiting() const { return m_bytes_waiting; }

private:
    struct item {
        speaker who;
        stream where = stream::out;
        std::string text;
        std::string type; // Set for a message that is not text.
        json content;
    };

    struct run_charts {
        std::string run;
        diagnose::curves curves;
        std::string display;
        bool has_changed = false;
    };
    struct unrecorded_metrics {
        speaker who;
        std::string recorder;
        json content;
    };

    bool has_pane(const speaker& who) const;
    void drop_cleared_items();
    bool show_in_pane(item& piece, bool labelled);
    void use_panels_place(item& piece);
    run_charts& charts_of(const std::string& run);
    void note_speaker(const speaker& who);
    std::string lay_out(const item& piece, bool labelled);
    void publish_text(stream where, std::string& text);
    void publish_bars(bool labelled);
    void publish_curves(bool at_once);
    void publish_live(std::string& display, const char* sort, json data);
    void record();
    void record_metrics();
    bool spend_message();

    cell_id m_cell;
    sink& m_sink;
    const output_options& m_options;
    std::optional<output_cap> m_cap; // Made when a worker first writes.
    std::vector<item> m_items;
    std::size_t m_bytes_waiting = 0;
    std::set<int> m_speakers;              // Two are enough to know.
    std::array<int, 2> m_mid_line{-1, -1}; // By stream: who left a line unfinished.

    std::map<std::pair<int, std::string>, std::pair<std::string, std::string>> m_bars;
    std::map<std::string, std::string> m_progress_lines; // By map.
    double m_own_bar_drawn_at = -HUGE_VAL;
    std::string m_bars_display;
    bool m_bars_changed = false;
    bool m_expects_crowd = false;
    std::size_t m_lines_below_bars = 0;

    std::string m_run;
    std::string m_panel_display; // Set if the places have been taken in advance.
    std::map<int, pane> m_panes;
    warning_folder m_warnings;

    std::vector<run_charts> m_charts;
    double m_curves_due = 0;

    std::map<std::string, recorder> m_recorders; // By run; "" records everything.
    std::map<int, unrecorded_metrics> m_unrecorded_metrics;

    double m_message_allowance;
    std::chrono::steady_clock::time_point m_allowance_time = std::chrono::steady_clock::now();
    std::size_t m_displays_dropped = 0;
};

} // namespace xspawn::relay
