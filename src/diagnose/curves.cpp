#include "diagnose/curves.hpp"

#include "base/table.hpp"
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
constexpr std::size_t most_lines = 8;
constexpr std::size_t most_buckets = 256;
constexpr std::size_t most_buckets_drawn = 4000; // In all: about 120 KB.
// These stay apart for colour-blind readers.
constexpr std::array<const char*, most_lines> colours{"#0072b2", "#d55e00", "#008060", "#b0508a",
                                                      "#9a6a00", "#444444", "#7040c0", "#207f9f"};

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

std::string number_text(double value) {
    return std::isnan(value)                                     ? "NaN"
           : value == std::floor(value) && std::abs(value) < 1e9 ? fmt::format("{:.0f}", value)
                                                                 : fmt::format("{:.4g}", value);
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
    // Halved, so that the largest numbers do not overflow.
    double part(double value) const {
        return to > from ? (value / 2 - from / 2) / (to / 2 - from / 2) : 0.5;
    }
};

std::string picture_of(const chart& one, std::size_t most) {
    constexpr double left = 64;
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
    const auto x_of = [&](double x) { return left + (width * xs.part(x)); };
    const auto y_of = [&](double y) { return top + (height * (1 - ys.part(y))); };
    auto body = svg::text(left, 17, "start", one.name) +
                fmt::format(R"(<path d="M{} {}v{}h{}" fill="none" stroke="#888"/>)", left, top,
                            height, width) +
                svg::text(left, top + height + 15, "start", number_text(xs.from)) +
                svg::text(left + (width / 2), top + height + 15, "middle", one.x_name) +
                svg::text(left + width, top + height + 15, "end", number_text(xs.to));
    if (ys.from <= ys.to) {
        body += svg::text(left - 5, y_of(ys.to) + 4, "end", number_text(ys.to)) +
                svg::text(left - 5, y_of(ys.from) + 4, "end", number_text(ys.from));
    }
    double row = top + height + 33;
    for (std::size_t number = 0; const auto& line : one.lines) {
        const auto* colour = colours.at(number++);
        std::string path;
        for (const auto& at : points_of(line, most)) {
            path += fmt::format("{:.1f},{:.1f} ", x_of(at.x), y_of(at.y));
        }
        body += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="{}" )"
                            R"(stroke-linecap="round"/>)",
                            path, colour, line.buckets.size() == 1 ? 5 : 1.3);
        if (line.gaps > 0) {
            body += fmt::format(R"(<path d="M{:.1f} {}v{}" stroke="{}" stroke-dasharray="3"/>)",
                                x_of(line.first_gap.x), top, height, colour);
        }
        body += svg::box(left - 22, row - 6, 16, 4, colour) +
                svg::text(left, row, "start",
                          fmt::format("{}: {}  {}", line.speaker, number_text(line.last.y),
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

double number_in(const json& value) {
    return value.is_number()   ? value.get<double>()
           : value.is_string() ? std::strtod(value.get_ref<const std::string&>().c_str(), nullptr)
                               : NAN;
}

std::string as_text(const metric_values& values) {
    std::string text;
    for (const auto& [name, value] : values) {
        text += (text.empty() ? "" : ", ") + name + " " + number_text(number_in(value));
    }
    return text;
}

void curves::series::add(point at) {
    ++count;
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

void curves::add(const std::string& speaker, const metric_values& values) {
    const auto named = [&](const char* name) {
        return std::ranges::find(values, name, &metric_values::value_type::first);
    };
    auto axis = named("step") != values.end() ? named("step") : named("epoch");
    const bool has_axis =
        axis != values.end() && values.size() > 1 && std::isfinite(number_in(axis->second));
    for (const auto& [name, value] : values) {
        if (has_axis && (name == "step" || name == "epoch")) {
            continue;
        }
        auto one = std::ranges::find(m_charts, name, &chart::name);
        if (one == m_charts.end() && m_charts.size() < most_charts) {
            one = m_charts.insert(one, {name, has_axis ? axis->first : "report"});
        }
        if (one == m_charts.end()) {
            m_leaves_out = true;
            continue;
        }
        auto& lines = one->lines;
        auto line = std::ranges::lower_bound(lines, speaker, {}, &series::speaker);
        if (line == lines.end() || line->speaker != speaker) {
            if (lines.size() == most_lines) {
                m_leaves_out = true;
                continue;
            }
            line = lines.insert(line, {speaker});
        }
        line->add({has_axis ? number_in(axis->second) : static_cast<double>(line->count + 1),
                   number_in(value)});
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
        html += picture_of(one, most_buckets_drawn / (lines + 8)) + " ";
        for (const auto& line : one.lines) {
            rows.push_back({one.name, line.speaker, sparkline(line), number_text(line.last.y),
                            gap_text(one, line)});
        }
    }
    const auto note = m_leaves_out ? fmt::format("Only {} names and {} workers are drawn. A job's "
                                                 "`metrics` has all.",
                                                 most_charts, most_lines)
                                   : "";
    return {{"text/html", "<div>" + html + (note.empty() ? "" : "<p>" + note + "</p>") + "</div>"},
            {"text/plain", xspawn::as_text(rows) + (note.empty() ? "" : "\n" + note)}};
}

} // namespace xspawn::diagnose
