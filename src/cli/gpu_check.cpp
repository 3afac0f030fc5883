#include "cli/gpu_check.hpp"

#include "base/style.hpp"
#include "base/text.hpp"
#include "base/time.hpp"
#include "cli/kernel_client.hpp"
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

// A check that hangs is a check that fails.
constexpr const char* set_alarm = R"(import signal
def _too_long(*_): raise TimeoutError("it took more than 45 s")
signal.signal(signal.SIGALRM, _too_long); signal.alarm(45))";

} // namespace

int check_gpus(const installation& own) {
    std::string printed;
    std::string complaints;
    os::catch_signals({SIGINT, SIGTERM, SIGHUP});
    kernel_client kernel(own, [&](const auto& /*id*/, const auto& type, const json& content) {
        if (type == "stream") {
            (content["name"] == "stdout" ? printed : complaints) += content.value("text", "");
        }
    });
    relay::console out;
    bool has_failed = false;
    for (const auto& [title, code] :
         read_checks(own.job_program.parent_path() / "_programs/gpu_check.txt")) {
        kernel.execute("alarm for " + title, set_alarm, true);
        printed = complaints = "";
        const double start = steady_time();
        const auto reply = kernel.execute(title, code);
        if (kernel.signal() != 0) {
            return os::exit_code_of(kernel.signal());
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
        if (error == "ModuleNotFoundError") {
            break; // Without torch, there is nothing to try.
        }
    }
    return has_failed ? 1 : 0;
}

} // namespace xspawn::cli
