#include "diagnose/curves.hpp"

#include "base/table.hpp"
#include "base/text.hpp"
#include "diagnose/svg.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace xspawn::diagnose {
namespace {

using chart = curves::chart;
using point = curves::point;
using series = curves::series;

constexpr std::size_t most_charts = 12;
constexpr std::size_t most_buckets = 256;
constexpr std::size_t most_buckets_drawn = 4000; // In all: about 120 KB.
// These stay apart for colour-blind readers.
constexpr std::array colours{"#0072b2", "#d55e00", "#008060", "#b0508a",
                             "#9a6a00", "#444444", "#7040c0", "#207f9f"};
// Each round of the colours has its own.
constexpr std::array dashes{"none", "7 3", "2 3", "9 3 2 3"};

void merge(curves::bucket& into, const curves::bucket& other) {
    into.low = other.low.y < into.low.y ? other.low : into.low;
    into.high = other.high.y > into.high.y ? other.high : into.high;
}

void halve(std::vector<curves::bucket>& buckets) {
    for (std::size_t at = 0; at < buckets.size(); ++at) {
        at % 2 == 0 ? void(buckets[at / 2] = buckets[at]) : merge(buckets[at / 2], buckets[at]);
    }
    buckets.resize((buckets.size() + 1) / 2);
}

std::vector<point> points_of(const series& line, std::size_t most) {
    auto buckets = line.buckets;
    while (buckets.size() > most) {
        halve(buckets);
    }
    std::vector<point> points;
    for (const auto& [low, high] : buckets) {
        points.push_back(low.x <= high.x ? low : high);
        if (low.y != high.y) {
            points.push_back(low.x <= high.x ? high : low);
        }
    }
    if (std::isfinite(line.last.y)) {
        points.push_back(line.last);
    }
    return points;
}

std::string number_text(double value, int digits = 4) {
    return std::isnan(value) ? "NaN"
           : value == std::floor(value) && std::abs(value) < 1e9
               ? fmt::format("{:.0f}", value)
               : fmt::format("{:.{}g}", value, digits);
}

std::string gap_text(const chart& of, const series& line) {
    return line.gaps == 0 ? ""
                          : fmt::format("{} at {} {}{}", number_text(line.first_gap.y), of.x_name,
                                        number_text(line.first_gap.x),
                                        line.gaps > 1 ? fmt::format(" +{}", line.gaps - 1) : "");
}

struct range {
    double from = INFINITY;
    double to = -HUGE_VAL;

    void add(double value) {
        from = std::min(from, value);
        to = std::max(to, value);
    }
    // The labels of its ends, with as many digits as it takes to tell them apart.
    std::pair<std::string, std::string> labels() const {
        int digits = 4;
        while (from < to && digits < 17 && number_text(from, digits) == number_text(to, digits)) {
            ++digits;
        }
        return {number_text(from, digits), number_text(to, digits)};
    }
    // Halved, so that the largest numbers do not overflow.
    double part(double value) const {
        return to > from ? (value / 2 - from / 2) / (to / 2 - from / 2) : 0.5;
    }
};

std::string legend_of(const series& line) {
    return line.attempt > 0 ? fmt::format("{}, attempt {}", line.speaker, line.attempt)
                            : line.speaker;
}

std::string picture_of(const chart& one, const std::string& run, std::size_t most) {
    constexpr double top = 26;
    constexpr double width = 300;
    constexpr double height = 150;
    range xs;
    range ys;
    for (const auto& line : one.lines) {
        xs.add(line.last.x);
        xs.add(line.gaps > 0 ? line.first_gap.x : line.last.x);
        for (const auto& at : points_of(line, most)) {
            xs.add(at.x);
            ys.add(at.y);
        }
    }
    const auto [x_from, x_to] = xs.labels();
    const auto [y_from, y_to] = ys.labels();
    constexpr double digit_width = 7.5;
    const double left = std::max(
        64.0, 8 + (digit_width * static_cast<double>(std::max(y_from.size(), y_to.size()))));
    const auto x_of = [&](double x) { return left + (width * xs.part(x)); };
    const auto y_of = [&](double y) { return top + (height * (1 - ys.part(y))); };
    auto body = svg::text(left, 17, "start", run.empty() ? one.name : run + ": " + one.name) +
                fmt::format(R"(<path d="M{} {}v{}h{}" fill="none" stroke="#888"/>)", left, top,
                            height, width) +
                svg::text(left, top + height + 15, "start", x_from) +
                svg::text(left + (width / 2), top + height + 15, "middle", one.x_name) +
                svg::text(left + width, top + height + 15, "end", x_to);
    if (ys.from <= ys.to) {
        body += svg::text(left - 5, y_of(ys.to) + 4, "end", y_to) +
                svg::text(left - 5, y_of(ys.from) + 4, "end", y_from);
    }
    double row = top + height + 33;
    for (std::size_t number = 0; const auto& line : one.lines) {
        const auto* colour = colours.at(number % colours.size());
        const auto* dash = dashes.at(number++ / colours.size() % dashes.size());
        std::string path;
        for (const auto& at : points_of(line, most)) {
            path += fmt::format("{:.1f},{:.1f} ", x_of(at.x), y_of(at.y));
        }
        body += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="{}" )"
                            R"(stroke-dasharray="{}" stroke-linecap="round"/>)",
                            path, colour, line.buckets.size() == 1 ? 5 : 1.3, dash);
        if (line.gaps > 0) {
            body += fmt::format(R"(<path d="M{:.1f} {}v{}" stroke="{}" stroke-dasharray="3"/>)",
                                x_of(line.first_gap.x), top, height, colour);
        }
        body += fmt::format(R"(<path d="M{:.0f} {:.0f}h24" stroke="{}" stroke-width="3" )"
                            R"(stroke-dasharray="{}"/>)",
                            left - 30, row - 4, colour, dash) +
                svg::text(left, row, "start",
                          fmt::format("{}: {}  {}", legend_of(line), number_text(line.last.y),
                                      gap_text(one, line)));
        row += 15;
    }
    return svg::image(left + width + 12, row - 6, body, one.name);
}

std::string sparkline(const series& line) {
    constexpr std::array levels{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    const auto points = points_of(line, 16);
    range ys;
    std::ranges::for_each(points, [&](const point& at) { ys.add(at.y); });
    std::string text;
    for (const auto& at : points) {
        text += levels.at(static_cast<std::size_t>(std::lround(7 * ys.part(at.y))));
    }
    return text;
}

} // namespace

std::string as_text(const metric_values& values) {
    std::string text;
    for (const auto& [name, value] : values) {
        text += (text.empty() ? "" : ", ") + printable(name) + " " + number_text(number_in(value));
    }
    return text;
}

void curves::series::add(point at) {
    last = at;
    if (!std::isfinite(at.y)) {
        first_gap = gaps++ == 0 ? at : first_gap;
        return;
    }
    if (!buckets.empty() && in_last_bucket < bucket_size) {
        merge(buckets.back(), {at, at});
        ++in_last_bucket;
        return;
    }
    if (buckets.size() == most_buckets) {
        halve(buckets);
        bucket_size *= 2;
    }
    buckets.push_back({at, at});
    in_last_bucket = 1;
}

void curves::series::drop_from(double x) {
    while (!buckets.empty() && std::max(buckets.back().low.x, buckets.back().high.x) >= x) {
        buckets.pop_back();
        in_last_bucket = bucket_size;
    }
    gaps = first_gap.x >= x ? 0 : gaps;
}

curves::curves(std::string run, std::size_t most_lines, std::string lines_are)
    : m_run(std::move(run)), m_most_lines(most_lines), m_lines_are(std::move(lines_are)) {}

std::pair<chart*, series*> curves::line_for(const std::string& name, const std::string& speaker) {
    auto one = std::ranges::find(m_charts, name, &chart::name);
    if (one == m_charts.end() && m_charts.size() < most_charts) {
        one = m_charts.insert(one, {name});
    }
    if (one != m_charts.end()) {
        auto& lines = one->lines;
        const auto line = std::ranges::lower_bound(lines, speaker, {}, &series::speaker);
        if (line != lines.end() && line->speaker == speaker) {
            return {&*one, &*line};
        }
        if (lines.size() < m_most_lines) {
            return {&*one, &*lines.insert(line, {speaker})};
        }
    }
    m_leaves_out = true;
    return {};
}

void curves::add(const std::string& speaker, const metric_values& values, int attempt) {
    add_report(speaker, 0, values, attempt);
}

void curves::add(const reported_item& item, const metric_values& values, int attempt) {
    m_most_lines = colours.size() * dashes.size();
    m_lines_are = "items";
    add_report(item.title, item.rank, values, attempt);
}

void curves::add_report(const std::string& speaker, int rank, const metric_values& values,
                        int attempt) {
    const bool has_axis = !axis_of(values).empty();
    for (const auto& [name, value] : values) {
        if (has_axis && is_position(name)) {
            continue;
        }
        const auto [one, line] = line_for(name, speaker);
        if (line != nullptr && (!line->rank || rank < *line->rank)) {
            *line = {.speaker = speaker, .rank = rank};
        }
        if (line != nullptr && line->rank == rank) {
            const double x = line->axis.place(values, attempt);
            if (std::exchange(line->attempt, attempt) != attempt) {
                line->drop_from(x);
            }
            line->add({x, number_in(value)});
            one->x_name = line->axis.title();
        }
    }
}

void curves::add(const std::string& speaker, const std::string& name, const std::string& x_name,
                 point at) {
    if (const auto [one, line] = line_for(name, speaker); line != nullptr) {
        line->add(at);
        one->x_name = x_name;
    }
}

json curves::draw() const {
    std::size_t lines = 1;
    for (const auto& one : m_charts) {
        lines += one.lines.size();
    }
    std::string html;
    table rows;
    for (const auto& one : m_charts) {
        html += picture_of(one, m_run, most_buckets_drawn / (lines + 8)) + " ";
        for (const auto& line : one.lines) {
            const auto who = m_run.empty() ? legend_of(line) : m_run + "/" + legend_of(line);
            rows.push_back({printable(one.name), who, sparkline(line), number_text(line.last.y),
                            gap_text(one, line)});
        }
    }
    const auto note = m_leaves_out ? fmt::format("Only {} names and {} {} are drawn. A job's "
                                                 "`metrics` has all.",
                                                 most_charts, m_most_lines, m_lines_are)
                                   : "";
    return {{"text/html", "<div>" + html + (note.empty() ? "" : "<p>" + note + "</p>") + "</div>"},
            {"text/plain", xspawn::as_text(rows) + (note.empty() ? "" : "\n" + note)}};
}

} // namespace xspawn::diagnose
