// Where one worker's reports of one metric lie on a chart's horizontal axis.
//
// A step that starts again in each epoch is counted on, so that the curve does not run backwards.
// A restarted worker goes back to the place from which it resumes.
#pragma once

#include "base/messages.hpp"

#include <map>

namespace xspawn::diagnose {

// Names with their numbers, in the caller's order. NaN and infinities are "nan", "inf" and "-inf".
using metric_values = std::vector<std::pair<std::string, json>>;

double number_in(const json& value);
// "step" or "epoch" if the report has one beside its metrics, and otherwise empty.
std::string axis_of(const metric_values& values);
// Whether this name is a report's position, and no metric.
bool is_position(const std::string& name);

class step_axis {
public:
    double place(const metric_values& values, int attempt);
    // "step", "epoch" or "report", and whether it is counted on.
    std::string title() const;

private:
    bool starts_again(double step, double epoch) const;

    std::string m_name;
    std::size_t m_count = 0;
    int m_attempt = 0;
    double m_first = 0;
    double m_step = 0;
    double m_epoch = 0;
    double m_stride = 1;
    double m_offset = 0;
    std::map<double, double> m_offsets; // By the epoch from which each holds.
};

} // namespace xspawn::diagnose
