#include "cli/checks.hpp"

#include "base/style.hpp"
#include "base/text.hpp"
#include "base/time.hpp"
#include "cli/kernel_client.hpp"
#include "os/program.hpp"
#include "relay/console.hpp"

#include <fmt/format.h>

namespace xspawn::cli {
namespace {

struct check {
    std::string title;
    std::string code;
};

std::vector<check> read_checks(const fs::path& file) {
    std::vector<check> checks;
    for (const auto& line : split_lines(os::read_file(file))) {
        if (constexpr std::string_view mark = "# %% "; line.starts_with(mark)) {
            checks.push_back({line.substr(mark.size()), ""});
        } else if (!checks.empty()) {
            checks.back().code += line + "\n";
        }
    }
    return checks;
}

constexpr double most_seconds = 45; // A check that hangs is a check that fails.
constexpr std::string_view asks_for_stop = "# The stop button is pressed after a second.\n";

} // namespace

int run_checks(const installation& own, const std::string& file) {
    std::string printed;
    std::string complaints;
    os::catch_signals({SIGINT, SIGTERM, os::sighup});
    kernel_client kernel(own, [&](const auto& /*id*/, const auto& type, const json& content) {
        if (type == "stream") {
            (content["name"] == "stdout" ? printed : complaints) += content.value("text", "");
        }
    });
    relay::console out;
    bool has_failed = false;
    for (const auto& [title, code] : read_checks(own.package / "_programs" / file)) {
        const bool is_stopped = code.starts_with(asks_for_stop);
        kernel.set_deadline(is_stopped ? 1 : most_seconds);
        printed = complaints = "";
        const double start = steady_time();
        auto reply = kernel.execute(title, code);
        if (kernel.signal() != 0 && kernel.signal() != os::sigalrm) {
            return os::exit_code_of(kernel.signal());
        }
        if (reply["status"] == "aborted" || (kernel.signal() != 0 && !is_stopped)) {
            reply.update({{"ename", "TimeoutError"}, {"evalue", "it did not end in time"}});
        }
        const auto error = reply.value("ename", "");
        const bool is_failure = !error.empty() && error != "Skipped";
        const auto mark = is_failure      ? paint(ink::red, "fail")
                          : error.empty() ? paint(ink::green, "pass")
                                          : paint(ink::yellow, "skip");
        const auto lines = split_lines(printed);
        const auto detail = is_failure       ? error + ": " + reply.value("evalue", "")
                            : !error.empty() ? reply.value("evalue", "")
                            : lines.empty()  ? ""
                                             : lines.back();
        out.write(false, fmt::format("{}  {:<43} {:>5.1f} s  {}\n{}", mark, title,
                                     steady_time() - start, detail, is_failure ? complaints : ""));
        has_failed |= is_failure;
        if (error == "ModuleNotFoundError" || reply["status"] == "aborted") {
            break; // Nothing else can be tried.
        }
    }
    return has_failed ? 1 : 0;
}

} // namespace xspawn::cli
