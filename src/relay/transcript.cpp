#include "relay/transcript.hpp"

#include "base/digest.hpp"
#include "base/time.hpp"
#include "extract/line_map.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

namespace xspawn::relay {
namespace {

// Jupyter's default limit is 3,000 messages in any 3 seconds.
constexpr double message_burst = 1500;
constexpr double messages_per_second = 300;

// The bars move to the end when so many lines have come after them, or a display has.
constexpr std::size_t most_lines_below_bars = 12;

bool is_output(const std::string& type) {
    return type.ends_with("display_data") || type == "clear_output";
}

// What a widget's update sets.
std::vector<std::string> keys_set_by(const json& content) {
    const auto state = content.value("/data/state"_json_pointer, json::object());
    std::vector<std::string> keys;
    for (const auto& entry : state.items()) {
        keys.push_back(entry.key());
    }
    return keys;
}

bool replaces(const std::string& type, const json& later, const json& earlier) {
    if (type == "comm_msg") {
        return later.value("comm_id", "") == earlier.value("comm_id", "") &&
               !keys_set_by(later).empty() && keys_set_by(later) == keys_set_by(earlier);
    }
    return later.value("transient", json()) == earlier.value("transient", json());
}

// The label may begin with the run's name.
bool is_rank(const speaker& who) {
    return who.label.starts_with("rank ") || who.label.find("/rank ") != std::string::npos;
}

// A display that its author may update keeps the id and the place that it was given.
bool can_move(const std::string& type, const json& content) {
    return type == "display_data" && !content.value("transient", json()).contains("display_id");
}

std::size_t index_of(stream where) {
    return static_cast<std::size_t>(where);
}

} // namespace

int rank_in(const std::string& label) {
    constexpr std::string_view word = "rank ";
    return label.starts_with(word) ? static_cast<int>(std::strtol(&label[word.size()], nullptr, 10))
                                   : -1;
}

transcript::transcript(cell_id cell, sink& to, const output_options& options)
    : m_cell(cell), m_sink(to), m_options(options), m_message_allowance(message_burst) {}

void transcript::note_speaker(const speaker& who) {
    if (who.id != 0 && m_speakers.size() < 2) {
        m_speakers.insert({who.id, who.has_peers ? 0 : who.id});
    }
}

void transcript::write(const speaker& who, stream where, std::string text) {
    if (text.empty()) {
        return;
    }
    note_speaker(who);
    m_bytes_waiting += text.size();
    if (const auto at = text.find('\r'); at != text.npos && text.compare(at, 2, "\r\n") != 0) {
        m_own_bar_drawn_at = steady_time();
    }
    if (!m_items.empty() && m_items.back().type.empty() && m_items.back().who.id == who.id &&
        m_items.back().where == where) {
        m_items.back().text += text;
    } else {
        m_items.push_back({who, where, std::move(text), {}, {}});
    }
}

void transcript::show(const std::string& type, json content, const speaker& who) {
    note_speaker(who);
    // Only the last state counts of what is replaced before anybody has seen it.
    if (type == "update_display_data" || type == "comm_msg") {
        std::erase_if(m_items, [&](const item& each) {
            return each.type == type && replaces(type, content, each.content);
        });
    } else if (type == "clear_output" && !has_pane(who)) {
        std::erase_if(m_items, [](const item& each) { return is_output(each.type); });
    }
    m_items.push_back({who, stream::out, {}, type, std::move(content)});
}

transcript::run_charts& transcript::charts_of(const std::string& run) {
    const auto key = m_run.empty() ? run : "";
    if (const auto found = std::ranges::find(m_charts, key, &run_charts::run);
        found != m_charts.end()) {
        return *found;
    }
    // A loop of launches must not keep all their points.
    constexpr std::size_t most_runs = 64;
    if (m_charts.size() == most_runs) {
        publish_curves(true);
        m_charts.erase(m_charts.begin());
    }
    m_curves_due = 0; // Its charts belong before the output of the next launch.
    return m_charts.emplace_back(run_charts{key, diagnose::curves(m_run)});
}

bool transcript::has_curves_waiting() const {
    return std::ranges::any_of(m_charts, &run_charts::has_changed);
}

void transcript::add_metrics(const speaker& who, const report& what) {
    auto& charts = charts_of(what.run);
    const bool has_prefix = !m_run.empty() && who.label.starts_with(m_run + "/");
    if (what.item) {
        charts.curves.add(*what.item, what.values, what.attempt);
    } else {
        charts.curves.add(who.label.substr(has_prefix ? m_run.size() + 1 : 0), what.values,
                          what.attempt);
    }
    charts.has_changed = true;
    if (const auto key = m_recorders.contains(what.run) ? what.run : "";
        m_recorders.contains(key)) {
        auto& waiting = m_unrecorded_metrics[who.id];
        // A map's worker goes on to other items, and each has entries of its own.
        if (!waiting.content.is_null() &&
            (waiting.content.value("item", json()) != json(what.item) ||
             waiting.content["attempt"] != what.attempt)) {
            m_recorders.at(waiting.recorder)(waiting.who, "metrics",
                                             std::exchange(waiting.content, {}));
        }
        if (waiting.content.is_null()) {
            waiting = {who, key, {{"attempt", what.attempt}}};
            if (what.item) {
                waiting.content["item"] = *what.item;
            }
        }
        waiting.content["rows"].push_back(json::array({what.time, what.values}));
        m_bytes_waiting += 32 * what.values.size();
    }
}

void transcript::record_with(recorder to, const std::string& run) {
    // Text that waits has been recorded exactly if it came while its recorder was there.
    run.empty() ? flush(false) : record_metrics();
    if (to) {
        m_recorders[run] = std::move(to);
    } else {
        m_recorders.erase(run);
    }
}

void transcript::belong_to(const std::string& run, bool is_beside_others) {
    m_run = run;
    if (is_beside_others && m_sink.is_a_page()) {
        publish_live(m_panel_display, "place", {{"text/plain", ""}});
        publish_live(m_bars_display, "place", {{"text/plain", ""}});
        publish_live(charts_of("").display, "place", {{"text/plain", ""}});
    }
}

void transcript::use_panels_place(item& piece) {
    const auto sort = piece.content.value("metadata", json::object()).value(live_mark, json());
    if (!m_panel_display.empty() && (sort == "panel" || sort == "over")) {
        piece.type = "update_display_data";
        piece.content["transient"]["display_id"] = m_panel_display;
    }
}

void transcript::record() {
    const auto everything = m_recorders.find("");
    for (const auto& piece : m_items) {
        if (everything == m_recorders.end()) {
            break;
        }
        if (piece.type.empty()) {
            everything->second(
                piece.who, "stream",
                {{"name", piece.where == stream::out ? "stdout" : "stderr"},
                 {"text", extract::name_cells(piece.text, m_options.folder.string())}});
        } else if (is_output(piece.type) &&
                   !piece.content.value("metadata", json::object()).contains(live_mark)) {
            everything->second(piece.who, piece.type, piece.content);
        }
    }
    record_metrics();
}

void transcript::record_metrics() {
    for (const auto& [id, waiting] : std::exchange(m_unrecorded_metrics, {})) {
        m_recorders.at(waiting.recorder)(waiting.who, "metrics", waiting.content);
    }
}

bool transcript::has_pane(const speaker& who) const {
    return is_rank(who) && m_sink.is_a_page();
}

// Only the last frame counts of those that a rank draws between two flushes.
void transcript::drop_cleared_items() {
    std::set<int> clearing;
    std::vector<item> kept;
    for (auto& piece : m_items | std::views::reverse) {
        const bool is_drawn =
            piece.type.empty() ? piece.where == stream::out : can_move(piece.type, piece.content);
        if (piece.type == "clear_output" && has_pane(piece.who)) {
            if (!clearing.insert(piece.who.id).second) {
                continue;
            }
        } else if (is_drawn && clearing.contains(piece.who.id)) {
            continue;
        }
        kept.push_back(std::move(piece));
    }
    m_items.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

// Returns false if the piece is none of a pane's business.
bool transcript::show_in_pane(item& piece, bool labelled) {
    if (piece.type == "clear_output") {
        m_panes[piece.who.id].clear(piece.content.value("wait", json()) == true);
        return true;
    }
    auto& own = m_panes.at(piece.who.id);
    const bool is_text = piece.type.empty();
    if (!own.has_room() ||
        !(is_text ? piece.where == stream::out : can_move(piece.type, piece.content))) {
        return false;
    }
    const auto publish = [&](json content) {
        auto [type, placed] = own.place(std::move(content));
        m_sink.publish(m_cell, type, std::move(placed));
    };
    if (is_text || labelled) {
        const auto mid_line = std::exchange(m_mid_line, {-1, -1});
        auto text = lay_out(is_text ? piece : item{piece.who, stream::out, "\n"}, labelled);
        m_mid_line = mid_line;
        text.resize(text.size() - (text.ends_with('\n') ? 1 : 0));
        publish({{"data", {{"text/plain", text}}}, {"metadata", json::object()}});
    }
    if (!is_text) {
        publish(std::move(piece.content));
    }
    return true;
}

void transcript::draw_bar(const speaker& who, const std::string& bar, std::string text) {
    if (text.empty()) {
        m_bars_changed |= m_bars.erase({who.id, bar}) > 0;
    } else {
        note_speaker(who);
        m_bars[{who.id, bar}] = {who.label, std::move(text)};
        m_bars_changed = true;
        m_own_bar_drawn_at = steady_time();
    }
}

void transcript::draw_progress(const std::string& map, const std::string& text, bool gives_way) {
    constexpr double seconds_of_rest = 30;
    const bool has_own_bar =
        !m_bars.empty() || steady_time() - m_own_bar_drawn_at < seconds_of_rest;
    if (text.empty() || (gives_way && has_own_bar)) {
        m_bars_changed |= m_progress_lines.erase(map) > 0;
    } else {
        m_bars_changed |= std::exchange(m_progress_lines[map], text) != text;
    }
}

void transcript::remove_bars(const speaker& who) {
    for (auto at = m_bars.lower_bound({who.id, ""});
         at != m_bars.end() && at->first.first == who.id; at = m_bars.erase(at)) {
        write(who, stream::err, at->second.second + "\n"); // Where it had got to.
        m_bars_changed = true;
    }
}

std::string transcript::lay_out(const item& piece, bool labelled) {
    int& mid_line = m_mid_line.at(index_of(piece.where));
    std::string text = mid_line >= 0 && mid_line != piece.who.id ? "\n" : "";
    auto named = extract::name_cells(piece.text, m_options.folder.string());
    if (piece.who.id != 0) {
        named = m_options.forks.name_cells(std::move(named));
    }
    if (!labelled || piece.who.id == 0) {
        text += named;
    } else {
        const auto prefix = "[" + piece.who.label + "] ";
        bool at_start = mid_line != piece.who.id;
        for (std::string_view rest = named; !rest.empty(); at_start = true) {
            const auto line = rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1);
            text.append(at_start ? prefix : "").append(line);
            rest.remove_prefix(line.size());
        }
    }
    mid_line = text.ends_with('\n') ? -1 : piece.who.id;
    if (piece.who.id == 0 || m_options.cap == 0) {
        return text;
    }
    if (!m_cap) {
        m_cap.emplace(m_options.cap, m_options.folder / fmt::format("cell-{}.log", m_cell));
    }
    const bool was_shut = m_cap->is_shut();
    text.resize(m_cap->pass(text).size());
    if (m_cap->is_shut()) {
        text += was_shut || text.empty() || text.ends_with('\n') ? "" : "\n";
        m_bars_changed = true;
    }
    return text;
}

bool transcript::spend_message() {
    const auto now = std::chrono::steady_clock::now();
    const std::chrono::duration<double> passed = now - std::exchange(m_allowance_time, now);
    m_message_allowance =
        std::min(message_burst, m_message_allowance + passed.count() * messages_per_second);
    if (m_message_allowance < 1) {
        return m_options.cap == 0;
    }
    --m_message_allowance;
    return true;
}

void transcript::publish_text(stream where, std::string& text) {
    if (!text.empty()) {
        m_lines_below_bars += static_cast<std::size_t>(std::ranges::count(text, '\n'));
        m_sink.publish(m_cell, "stream",
                       {{"name", where == stream::out ? "stdout" : "stderr"},
                        {"text", std::exchange(text, {})}});
    }
}

void transcript::flush(bool crowded) {
    const bool has_several = crowded || m_expects_crowd || m_speakers.size() > 1;
    const bool labelled = m_options.labels && (has_several || !m_run.empty());
    record();
    drop_cleared_items();
    std::array<std::string, 2> texts;
    const auto publish_texts = [&] {
        publish_text(stream::out, texts[0]);
        publish_text(stream::err, texts[1]);
    };
    for (auto& piece : std::exchange(m_items, {})) {
        if (m_panes.contains(piece.who.id) ||
            (piece.type == "clear_output" && has_pane(piece.who))) {
            publish_texts();
            if (show_in_pane(piece, labelled)) {
                continue;
            }
        }
        if (piece.type.empty()) {
            if (piece.where == stream::err && is_rank(piece.who)) {
                piece.text = m_warnings.pass(piece.who.label, piece.text);
            }
            if (piece.text.empty()) {
                continue;
            }
            // When messages run short, the order between the two streams is given up first.
            if (!texts.at(1 - index_of(piece.where)).empty() && spend_message()) {
                publish_texts();
            }
            texts.at(index_of(piece.where)) += lay_out(piece, labelled);
        } else if (spend_message() || piece.type != "display_data") {
            if (piece.type == "display_data" && piece.who.id != 0) {
                m_lines_below_bars += most_lines_below_bars;
                texts[0] += labelled ? lay_out({piece.who, stream::out, "\n"}, true) : "";
            }
            publish_texts();
            if (piece.type == "clear_output") {
                m_bars_display.clear();
                std::ranges::for_each(m_charts, [](auto& charts) { charts.display.clear(); });
                m_panes.clear();
                m_mid_line = {-1, -1};
            }
            use_panels_place(piece);
            m_sink.publish(m_cell, piece.type, std::move(piece.content));
        } else {
            ++m_displays_dropped;
        }
    }
    publish_texts();
    for (auto& [id, own] : m_panes) {
        for (auto& [type, content] : own.tidy()) {
            m_sink.publish(m_cell, type, std::move(content));
        }
    }
    m_bytes_waiting = 0;
    if (std::exchange(m_bars_changed, false)) {
        publish_bars(labelled);
    }
    publish_curves(false);
}

void transcript::publish_live(std::string& display, const char* sort, json data) {
    const bool is_new = display.empty();
    display = is_new ? random_id() : display;
    m_sink.publish(m_cell, is_new ? "display_data" : "update_display_data",
                   {{"data", std::move(data)},
                    {"metadata", {{live_mark, sort}}},
                    {"transient", {{"display_id", display}}}});
}

void transcript::publish_curves(bool at_once) {
    constexpr double bytes_per_second = 40'000;
    if (!has_curves_waiting() || (!at_once && steady_time() < m_curves_due)) {
        return;
    }
    std::size_t size = 0;
    for (auto& charts : m_charts) {
        if (std::exchange(charts.has_changed, false)) {
            auto data = charts.curves.draw();
            size += data["text/html"].get_ref<std::string&>().size();
            publish_live(charts.display, "curves", std::move(data));
        }
    }
    m_curves_due = steady_time() + std::max(0.5, static_cast<double>(size) / bytes_per_second);
}

void transcript::publish_bars(bool labelled) {
    std::string text;
    for (const auto& [map, line] : m_progress_lines) {
        text += line + "\n";
    }
    for (const auto& [key, bar] : m_bars) {
        text += (labelled ? "[" + bar.first + "] " : "") + bar.second + "\n";
    }
    if (const auto latest = m_cap ? m_cap->latest_line() : ""; !latest.empty()) {
        text += "[xspawn: too much output to show. The latest line:]\n" + latest + "\n";
    }
    if (!m_bars_display.empty() && !text.empty() && m_panel_display.empty() &&
        m_lines_below_bars >= most_lines_below_bars) {
        publish_live(m_bars_display, "bars", {{"text/plain", ""}});
        m_bars_display.clear();
    }
    m_lines_below_bars = m_bars_display.empty() ? 0 : m_lines_below_bars;
    if (!m_bars_display.empty() || !text.empty()) {
        publish_live(m_bars_display, "bars", {{"text/plain", text}});
    }
}

void transcript::conclude(bool crowded) {
    flush(crowded);
    if (auto tail = m_cap ? m_cap->take_tail() : ""; !tail.empty()) {
        m_mid_line = {-1, -1};
        write({}, stream::out, std::move(tail));
        m_bars_changed = true;
    }
    if (const auto dropped = std::exchange(m_displays_dropped, 0)) {
        write({}, stream::err,
              fmt::format("[xspawn: {} displays came too quickly to be shown.]\n", dropped));
    }
    flush(crowded);
    publish_curves(true);
    if (m_cap) {
        m_cap->rest();
    }
}

} // namespace xspawn::relay
