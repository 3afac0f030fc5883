// From the failures of related workers to one report, with the first cause on top.
#pragma once

#include "base/messages.hpp"
#include "diagnose/trace.hpp"

#include <cstdint>
#include <optional>
#include <span>

namespace xspawn::diagnose {

struct failure {
    std::string worker; // "rank 1"
    int pid = 0;
    std::int64_t time = 0;        // Monotonic nanoseconds: of the raise, or else of the death.
    std::optional<trace> error;   // Without one, it is a hard exit or a signal.
    std::optional<int> exit_code; // Minus the signal, for one.
    stack last_stack;
    std::size_t last_size = 0;
    std::string memory_evidence; // What shows that it was killed for lack of memory.
    std::string loss;            // In place of all that: how contact with it was lost.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(failure, worker, pid, time, error, exit_code,
                                                last_stack, last_size, memory_evidence)

// "ranks 0, 2" from "rank 0" and "rank 2".
std::string names_of(std::vector<std::string> workers);

bool is_knock_on(const failure& what);
// Seconds from a first failure to its report: for peers that fail alike or, if only knock-on errors
// are known, for a cause that is still unwinding.
constexpr double time_to_wait(bool has_cause) {
    return has_cause ? 0.1 : 1.5;
}
// Whether they differ only in worker and time.
bool are_alike(const failure& a, const failure& b);
// Knock-on errors come last whatever their times; otherwise the earliest comes first.
// `unwinding` are exceptions that peers were handling, blamed only if nothing else explains the
// rest.
void sort_by_blame(std::vector<failure>& failures, const std::vector<failure>& unwinding = {});

// "rank 1 (pid 12) was killed by SIGSEGV"
std::string headline(const failure& what);
// The first in full, with advice, and the rest folded beneath it. Coloured.
std::string report(std::span<const failure> sorted);
struct cause {
    std::string headline;
    std::string report;
    int pid = 0;
    bool raised = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(cause, headline, report, pid, raised)
cause first_cause(std::span<const failure> sorted);
// One line for a failure that only repeats or follows one that is already reported.
std::string aside(const failure& what, const failure& reported);

// The frames of a trace whose frames also have "locals", a list of names and values. Coloured.
std::string post_mortem(const std::string& worker, const nlohmann::json& error);

struct stack_sample {
    std::string worker;
    std::optional<stack> frames; // Nothing if it did not answer.
};

// Where workers are, grouped by equal stacks. Coloured.
std::string report(std::span<const stack_sample> stack_samples);

} // namespace xspawn::diagnose
