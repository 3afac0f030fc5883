#include "jobs/comparison.hpp"

#include "base/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <ranges>

namespace xspawn::jobs {
namespace {

// As Python would write it, but text without its quotation marks.
std::string text_of(const json& value) {
    if (value.is_string()) {
        return value;
    }
    if (value.is_object() && value.size() == 1) { // A tuple, or a number that JSON lacks.
        return text_of(value.front());
    }
    if (value.is_array()) {
        std::vector<std::string> parts;
        std::ranges::transform(value, std::back_inserter(parts), text_of);
        return fmt::format("({})", fmt::join(parts, ", "));
    }
    if (value.is_boolean()) {
        return value.get<bool>() ? "True" : "False";
    }
    return value.is_null() ? "None" : to_text(value);
}

// One job's reports of one metric.
class mean_curve {
public:
    void add(const std::string& label, int attempt, const diagnose::metric_values& values,
             double y) {
        auto& axis = m_axes[label];
        const double x = axis.place(values, attempt);
        if (attempt > m_attempt) { // The restarted ranks go over this ground again.
            m_attempt = attempt;
            m_sums.erase(m_sums.lower_bound(x), m_sums.end());
        }
        m_sums[x].first += y;
        ++m_sums[x].second;
    }

    void draw(diagnose::curves& into, const std::string& run, const std::string& metric) const {
        const auto x_name = m_axes.empty() ? "" : m_axes.begin()->second.title();
        for (const auto& [x, sum] : m_sums) {
            into.add(run, metric, x_name, {x, sum.first / sum.second});
        }
    }

private:
    std::map<std::string, diagnose::step_axis> m_axes; // By worker.
    std::map<double, std::pair<double, int>> m_sums;   // By step: the sum, and of how many.
    int m_attempt = 0;
};

// A map has a curve for each item, by its title, and any other job has one with no title. The
// names of all the job's metrics go to `names`.
std::map<std::string, mean_curve> read_curves(const job& work, const std::string& metric,
                                              std::set<std::string>& names) {
    std::map<std::string, mean_curve> curves;
    journal_reader journal((work.folder() / "journal").string());
    do {
        for (const auto& each : journal.read()) {
            const auto title = item_in(each).value_or(diagnose::reported_item{}).title;
            const auto reporter = reporter_of(each);
            for (const auto& [time, values] : metrics_in(each)) {
                for (const auto& [name, value] : values) {
                    names.insert(name);
                    if (name == metric) {
                        curves[title].add(reporter, attempt_in(each), values,
                                          diagnose::number_in(value));
                    }
                }
            }
        }
    } while (!journal.is_at_end());
    return curves;
}

} // namespace

std::vector<std::string> differing_params(const std::vector<job>& jobs) {
    std::map<std::string, const json*> first_values;
    std::set<std::string> differing;
    std::map<std::string, std::size_t> runs;                             // By title.
    std::map<std::string, std::map<std::string, std::size_t>> runs_with; // And by parameter.
    for (const auto& each : jobs) {
        ++runs[each.plan().title];
        for (const auto& [name, value] : each.plan().params) {
            ++runs_with[each.plan().title][name];
            if (*first_values.try_emplace(name, &value).first->second != value) {
                differing.insert(name);
            }
        }
    }
    std::vector<std::string> texts;
    for (const auto& each : jobs) {
        const auto& title = each.plan().title;
        std::vector<std::string> parts;
        for (const auto& [name, value] : each.plan().params) {
            if (differing.contains(name) || runs_with[title][name] < runs[title]) {
                parts.push_back(printable(name + "=" + text_of(value)));
            }
        }
        texts.push_back(fmt::format("{}", fmt::join(parts, ", ")));
    }
    return texts;
}

json plot_of(const std::vector<job>& jobs, const std::string& metric) {
    constexpr std::size_t most_runs = 32;
    std::map<std::string, int> namesakes;
    for (const auto& each : jobs) {
        ++namesakes[each.plan().name];
    }
    diagnose::curves chart("", most_runs, "runs");
    std::set<std::string> names;
    // The latest first, since those past the limit are left out.
    for (const auto& each : jobs | std::views::reverse) {
        const auto& plan = each.plan();
        const auto run = plan.name.empty()           ? plan.id
                         : namesakes[plan.name] == 1 ? plan.name
                                                     : plan.name + " " + plan.id;
        for (const auto& [item, curve] : read_curves(each, metric, names)) {
            curve.draw(chart, item.empty() ? run : fmt::format("{}/{}", run, item), metric);
        }
    }
    if (!names.contains(metric)) {
        throw std::invalid_argument(
            fmt::format("none of these jobs has reported '{}'. They have {}", metric,
                        names.empty() ? "no metrics" : fmt::format("{}", fmt::join(names, ", "))));
    }
    return chart.draw();
}

} // namespace xspawn::jobs
