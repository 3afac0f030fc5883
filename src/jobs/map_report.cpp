#include "jobs/map_report.hpp"

#include "base/style.hpp"
#include "base/text.hpp"

#include <fmt/format.h>

namespace xspawn::jobs {
namespace {

constexpr std::size_t most_groups = 10;
constexpr std::size_t most_items_named = 8;

// Failures of one type and place.
struct failure_group {
    std::size_t count = 0;
    std::vector<std::pair<std::size_t, item_failure>> named; // The first few, with their indexes.

    std::string text() const {
        const auto& first = named.front().second;
        auto lines = fmt::format("  {} for {} item{}: {}\n", first.type, count,
                                 count == 1 ? "" : "s", printable(first.message));
        for (const auto& [index, each] : named) {
            lines += fmt::format("    item {}: {}", index, printable(each.item));
            if (each.message != first.message) {
                lines += fmt::format(" ({})", printable(each.message));
            }
            lines += "\n";
        }
        if (count > named.size()) {
            lines += fmt::format("    and {} more\n", count - named.size());
        }
        return lines;
    }
};

struct folded_failures {
    std::vector<failure_group> groups;
    std::size_t count = 0;
    std::size_t in_no_group = 0;

    void add(std::size_t index, item_failure failure) {
        ++count;
        auto group = std::ranges::find_if(groups, [&](const failure_group& each) {
            const auto& first = each.named.front().second;
            return first.type == failure.type && first.place == failure.place;
        });
        if (group == groups.end() && groups.size() == most_groups) {
            ++in_no_group;
            return;
        }
        if (group == groups.end()) {
            group = groups.emplace(group);
        }
        if (++group->count <= most_items_named) {
            group->named.emplace_back(index, std::move(failure));
        }
    }

    std::string text() const {
        std::string lines;
        for (const auto& group : groups) {
            lines += group.text();
        }
        if (in_no_group > 0) {
            lines += fmt::format("  and {} that failed in other ways\n", in_no_group);
        }
        return lines;
    }
};

folded_failures fold(const item_table& items) {
    folded_failures folded;
    for (std::size_t index = 0; index < items.payloads().size(); ++index) {
        if (is_failure(items.payloads()[index])) {
            folded.add(index, failure_in(items.payloads()[index]));
        }
    }
    return folded;
}

std::string of_total(std::int64_t count, const item_table& items) {
    return items.total() ? fmt::format("{} of {} items", count, *items.total())
                         : fmt::format("{} items", count);
}

} // namespace

item_failure failure_in(std::string_view payload) {
    const auto fields = json::parse(payload.substr(1, payload.find('\0') - 1), nullptr, false);
    return fields.is_object() ? fields.get<item_failure>() : item_failure{};
}

ranks::outcome conclude_map(const item_table& items, ranks::outcome ended) {
    const auto finished = items.count_results();
    ended.has_results = finished == items.total();
    ended.raised = false;
    ended.rank = -1;
    if (ended.has_results && ended.state == "succeeded") {
        return {.state = "succeeded", .has_results = true};
    }
    const auto failures = fold(items);
    const auto failed = static_cast<std::int64_t>(failures.count);
    if (ended.state == "succeeded" && failed > 0 && finished + failed == items.total()) {
        const auto& [index, first] = failures.groups.front().named.front();
        const auto headline =
            fmt::format("{} failed. The first is item {}: {}: {}", of_total(failed, items), index,
                        first.type, first.message);
        const auto report = fmt::format(
            "{}{} failed, and {} finished. The job has their `.errors` and `.results`.\n{}\n{}",
            bold("xspawn: "), of_total(failed, items), finished, failures.text(), first.report);
        return {"failed", 1, 0, headline, report, -1, true};
    }
    if (ended.state == "succeeded") {
        const std::string headline = "some results were lost on their way";
        ended = {"failed", 1, 0, headline, headline + "\n"};
    }
    ended.report += fmt::format("{}{} had finished", bold("xspawn: "), of_total(finished, items));
    ended.report +=
        failed > 0 ? fmt::format(", and {} had failed.\n{}", failed, failures.text()) : ".\n";
    return ended;
}

} // namespace xspawn::jobs
