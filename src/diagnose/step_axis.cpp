#include "diagnose/step_axis.hpp"

#include <algorithm>
#include <cmath>

namespace xspawn::diagnose {
namespace {

// NaN if the report lacks it.
double number_named(const metric_values& values, const std::string& name) {
    const auto found = std::ranges::find(values, name, &metric_values::value_type::first);
    return found == values.end() ? NAN : number_in(found->second);
}

} // namespace

double number_in(const json& value) {
    return value.is_number()   ? value.get<double>()
           : value.is_string() ? std::strtod(value.get_ref<const std::string&>().c_str(), nullptr)
                               : NAN;
}

std::string axis_of(const metric_values& values) {
    for (const char* name : {"step", "epoch"}) {
        if (values.size() > 1 && std::isfinite(number_named(values, name))) {
            return name;
        }
    }
    return {};
}

bool is_position(const std::string& name) {
    return name == "step" || name == "epoch";
}

bool step_axis::starts_again(double step, double epoch) const {
    if (epoch > m_epoch) {
        return step < m_step || step <= m_first;
    }
    return step <= m_first && m_step > m_first;
}

double step_axis::place(const metric_values& values, int attempt) {
    const auto name = axis_of(values);
    const double step =
        name.empty() ? static_cast<double>(m_count + 1) : number_named(values, name);
    const double given = name == "step" ? number_named(values, "epoch") : 0;
    const double epoch = std::isfinite(given) ? std::floor(given) : 0;
    if (m_count++ == 0) {
        m_name = name.empty() ? "report" : name;
        m_first = step;
    } else if (attempt != m_attempt && epoch <= m_epoch) {
        const auto after = m_offsets.upper_bound(epoch);
        m_offset = after == m_offsets.begin() || !std::isfinite(given) || name != "step"
                       ? 0
                       : std::prev(after)->second;
    } else if (starts_again(step, epoch)) {
        m_offset += m_step + (step > 0 ? 0 : m_stride);
        m_offsets[epoch] = m_offset;
    } else if (step > m_step) {
        m_stride = step - m_step;
    }
    m_attempt = attempt;
    m_step = step;
    m_epoch = epoch;
    return m_offset + step;
}

std::string step_axis::title() const {
    return m_offsets.empty() ? m_name : m_name + "s in all";
}

} // namespace xspawn::diagnose
