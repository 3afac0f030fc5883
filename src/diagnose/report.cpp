#include "diagnose/report.hpp"

#include "base/style.hpp"
#include "base/table.hpp"
#include "diagnose/advice.hpp"
#include "os/process.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace xspawn::diagnose {
namespace {

std::string summary(const trace& error) {
    return error.type + ": " + error.message;
}

std::string first_line(const std::string& text) {
    return text.substr(0, text.find('\n'));
}

// Each group keeps the order of the items, and the groups the order of their first items.
template <class Item, class Alike>
auto group(std::span<const Item> items, Alike alike) {
    std::vector<std::pair<const Item*, std::vector<std::string>>> groups;
    for (const auto& item : items) {
        auto found = std::ranges::find_if(groups, [&](auto& g) { return alike(*g.first, item); });
        if (found == groups.end()) {
            found = groups.insert(found, {&item, {}});
        }
        found->second.push_back(item.worker);
    }
    return groups;
}

std::string ending(const failure& what) {
    if (what.error) {
        return "failed";
    }
    return what.loss.empty() ? os::describe_exit(what.exit_code.value_or(0)) : what.loss;
}

std::string advice_lines(std::string_view about) {
    std::string text;
    for (const auto& sentence : advice_for(about)) {
        text += bold("xspawn: ") + sentence + "\n";
    }
    return text;
}

std::string in_full(const failure& what) {
    auto text = alarm(headline(what)) + "\n";
    if (what.error) {
        text += render(*what.error);
    } else if (const auto frames = render(what.last_stack); !frames.empty()) {
        text += "It was here (most recent call last):\n" + frames;
    }
    if (!what.error && what.exit_code == -os::sigkill) {
        const auto size = what.last_size == 0 ? ""
                                              : fmt::format(" Its last known size was {}.",
                                                            byte_size(what.last_size));
        text += what.memory_evidence.empty()
                    ? fmt::format("The signal did not come from xspawn.{}\n", size)
                    : fmt::format("It probably ran out of memory: {}.{} Use fewer workers or less "
                                  "data in each.\n",
                                  what.memory_evidence, size);
    }
    return text + advice_lines(without_colour(text));
}

std::string folded(const std::string& workers, const failure& what, const failure& first) {
    if (are_alike(what, first)) {
        return fmt::format("{}: the same failure as {}\n", workers, first.worker);
    }
    const auto place = place_of(what.error ? what.error->frames : what.last_stack);
    return fmt::format("{}: then lost contact{}{} ({})\n", workers, place.empty() ? "" : " at ",
                       place, what.error ? what.error->type : first_line(ending(what)));
}

} // namespace

std::string names_of(std::vector<std::string> workers) {
    const auto kind = workers.front().substr(0, workers.front().rfind(' ') + 1);
    if (workers.size() > 1 && (kind == "rank " || kind == "worker ") &&
        std::ranges::all_of(workers, [&](const auto& name) { return name.starts_with(kind); })) {
        for (auto& name : workers) {
            name.erase(0, kind.size());
        }
        return fmt::format("{}s {}", kind.substr(0, kind.size() - 1), fmt::join(workers, ", "));
    }
    return fmt::format("{}", fmt::join(workers, ", "));
}

bool is_knock_on(const failure& what) {
    return what.error && is_knock_on(summary(*what.error));
}

bool are_alike(const failure& a, const failure& b) {
    if (a.error && b.error) {
        // Lost connections differ in their addresses only.
        return a.error->frames == b.error->frames &&
               (summary(*a.error) == summary(*b.error) || (is_knock_on(a) && is_knock_on(b)));
    }
    return !a.error && !b.error && a.exit_code == b.exit_code && a.last_stack == b.last_stack &&
           a.loss == b.loss;
}

void sort_by_blame(std::vector<failure>& failures, const std::vector<failure>& unwinding) {
    if (!failures.empty() &&
        std::ranges::all_of(failures, [](const failure& f) { return is_knock_on(f); })) {
        failures.insert(failures.end(), unwinding.begin(), unwinding.end());
    }
    std::ranges::stable_sort(failures, {},
                             [](const failure& f) { return std::pair(is_knock_on(f), f.time); });
}

std::string headline(const failure& what) {
    return fmt::format("{} (pid {}) {}", what.worker, what.pid, ending(what));
}

std::string report(std::span<const failure> sorted) {
    std::string text;
    for (auto& [what, workers] : group(sorted, are_alike)) {
        const bool is_first = what == &sorted.front();
        if (is_first || !is_knock_on(*what)) {
            text += (is_first ? "" : "\nLater, ") + in_full(*what);
            workers.erase(workers.begin());
            if (!workers.empty()) {
                text += folded(names_of(workers), *what, *what);
            }
        } else {
            text += folded(names_of(workers), *what, sorted.front());
        }
    }
    return text;
}

cause first_cause(std::span<const failure> sorted) {
    const auto& first = sorted.front();
    return {headline(first), report(sorted), first.pid, first.error.has_value()};
}

std::string aside(const failure& what, const failure& reported) {
    return folded(what.worker, what, reported);
}

std::string post_mortem(const std::string& worker, const nlohmann::json& error) {
    auto text = alarm(worker + " failed") + " (most recent call last):\n\n";
    for (const auto& at : error.at("frames")) {
        if (const auto shown = render(stack{at.get<frame>()}); !shown.empty()) {
            table locals;
            for (const auto& each : at.value("locals", nlohmann::json::array())) {
                locals.push_back({"    " + each.at(0).get<std::string>(), "=", each.at(1)});
            }
            text += shown + as_text(locals) + (locals.empty() ? "" : "\n\n");
        }
    }
    return text + bold(error.at("type").get<std::string>()) + ": " +
           error.at("message").get<std::string>() + "\n";
}

std::string report(std::span<const stack_sample> stack_samples) {
    std::string text;
    const auto same_place = [](const auto& a, const auto& b) { return a.frames == b.frames; };
    for (const auto& [seen, workers] : group(stack_samples, same_place)) {
        const auto names = bold(names_of(workers));
        const auto frames = seen->frames ? render(*seen->frames) : "";
        if (!seen->frames) {
            text += names + ": no answer\n";
        } else if (frames.empty()) {
            text += names + ": not in the notebook's code\n";
        } else {
            text += fmt::format("{} at {}:\n{}", names, place_of(*seen->frames), frames);
        }
        for (const auto& at : seen->frames.value_or(stack{})) {
            text += advice_lines(at.function);
        }
    }
    return text;
}

} // namespace xspawn::diagnose
