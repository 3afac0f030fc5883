#include "workers/ready_starter.hpp"

#include <algorithm>
#include <thread>

namespace xspawn::workers {
namespace {

using namespace std::chrono_literals;
using phase = warm_template::phase;

// Before any cell has shown how many it starts, if there are processors for them.
constexpr std::size_t usual_count = 4;
constexpr std::size_t least_count = 2;
// For one that only adds to its imports. That is still quicker than a cold start.
constexpr auto patience = 250ms;

bool is_same_use(const conditions& a, const conditions& b) {
    return a.varying.empty() == b.varying.empty();
}

} // namespace

void ready_starter::poll() {
    std::vector<conditions> to_replace;
    std::size_t bytes = 0;
    m_spares.remove_if([&](spare& each) {
        auto& one = *each.process;
        const bool is_gone = one.poll() == phase::gone;
        m_bytes_of_one = std::max(m_bytes_of_one, one.made().memory_bytes);
        bytes += is_gone ? 0 : one.made().memory_bytes;
        if (is_gone && note_end(each.wanted, one)) {
            to_replace.push_back(each.wanted);
        } else if (is_gone) {
            m_why_none = "the templates had been released";
        }
        return is_gone || (m_limits.bytes > 0 && bytes > m_limits.bytes);
    });
    for (const auto& wanted : to_replace) {
        top_up(wanted);
    }
}

void ready_starter::order(spare& one, std::size_t place) {
    // Nobody polls between cells, so one that grows past its share has to leave by itself.
    one.process->order({one.wanted.command, missing(one.wanted, one.process.get()),
                        one.wanted.varying, m_limits.idle_seconds, "",
                        m_limits.bytes / (place + 1)});
}

void ready_starter::top_up(const conditions& wanted) {
    const std::size_t processors = std::thread::hardware_concurrency();
    const auto target =
        std::max(least_count, std::min(processors, std::max(usual_count, demand_for(wanted).most)));
    auto count = static_cast<std::size_t>(std::ranges::count_if(
        m_spares, [&](auto& each) { return is_same_use(each.wanted, wanted); }));
    for (; count < target; ++count) {
        const auto place = m_spares.size();
        if (m_limits.bytes > 0 && (place + 1) * m_bytes_of_one > m_limits.bytes) {
            m_why_none = "the option warm_memory leaves no room for more templates";
            return;
        }
        order(m_spares.emplace_back(spare{wanted, new_template(wanted)}), place);
    }
}

void ready_starter::prepare_for(const conditions& wanted) {
    m_spares.remove_if([&](const spare& each) {
        return is_same_use(each.wanted, wanted) &&
               !(mismatch_of(each.process.get(), each.wanted, wanted).empty() &&
                 changed_on_disk(each.process->made().folders).empty());
    });
    for (std::size_t place = 0; auto& each : m_spares) {
        if (is_same_use(each.wanted, wanted) && !missing(wanted, each.process.get()).empty()) {
            order(each, place);
        }
        ++place;
    }
    top_up(wanted);
}

std::string ready_starter::changes_on_disk(const template_origin& made, std::int64_t cell) {
    auto why = changed_on_disk(made.folders);
    const auto now = std::chrono::steady_clock::now();
    if (why.empty() &&
        (cell != m_checked_in_cell || now - m_checked_at > 2s || made.files != m_checked)) {
        why = changed_on_disk(made.files);
        m_checked = made.files;
        m_checked_in_cell = why.empty() ? cell : -1;
        m_checked_at = now;
    }
    return why;
}

started_worker ready_starter::start_warm(const request& asked) {
    auto& count = demand_for(asked.wanted);
    count.in_cell = std::exchange(count.cell, asked.cell) == asked.cell ? count.in_cell + 1 : 1;
    count.most = std::max(count.most, count.in_cell);
    started_worker worker{.why_cold = m_why_none};
    auto wait = patience;
    for (auto at = m_spares.begin(); at != m_spares.end(); ++at) {
        auto& one = *at->process;
        worker.why_cold = mismatch_of(&one, at->wanted, asked.wanted);
        if (!worker.why_cold.empty()) {
            continue;
        }
        if (one.await(one.has_reported() ? std::exchange(wait, 0ms) : 0ms) != phase::ready) {
            worker.why_cold = "the templates were still importing";
            continue;
        }
        // Its latest imports may have read more variables.
        worker.why_cold = mismatch(one.made(), asked.wanted);
        if (worker.why_cold.empty()) {
            worker.why_cold = shadowing(one.made(), asked.wanted);
        }
        if (worker.why_cold.empty()) {
            worker.why_cold = changes_on_disk(one.made(), asked.cell);
            worker = worker.why_cold.empty() ? start_from(one, asked) : std::move(worker);
            m_spares.erase(at);
            m_why_none = "earlier workers had taken all the templates";
            break;
        }
    }
    return worker;
}

bool ready_starter::is_worth_awaiting(const conditions& wanted,
                                      const std::set<std::string>& packages) {
    const std::scoped_lock lock(m_mutex);
    poll();
    bool is_coming = false;
    for (const auto& [made_for, one] : m_spares) {
        if (!mismatch_of(one.get(), made_for, wanted).empty()) {
            continue;
        }
        if (one->poll() == phase::ready) {
            return false;
        }
        is_coming |= std::ranges::any_of(one->modules(), [&](const auto& name) {
            return packages.contains(name.substr(0, name.find('.')));
        });
    }
    return is_coming;
}

void ready_starter::release() {
    const std::scoped_lock lock(m_mutex);
    m_spares.clear();
}

json ready_starter::list_templates() const {
    auto rows = json::array();
    for (const auto& each : m_spares) {
        rows.push_back(row_of(*each.process, each.process->poll() == phase::ready, false));
    }
    return rows;
}

} // namespace xspawn::workers
