#include "cli/doctor.hpp"

#include "base/style.hpp"
#include "cli/checks.hpp"
#include "jobs/engine.hpp"
#include "os/folder.hpp"
#include "os/platform.hpp"
#include "os/program.hpp"
#include "os/survey.hpp"
#include "os/write_watch.hpp"
#include "ranks/placement.hpp"
#include "relay/console.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace xspawn::cli {
namespace {

using namespace std::chrono_literals;
enum class grade { ok, note, problem };

struct finding {
    grade level;
    std::string text; // With the cure, unless it is ok.
};

json ask_python(const installation& own) {
    const auto [code, text] =
        os::run_briefly({own.python, "-P", "-m", "xspawn._programs.facts"}, 120s);
    if (code != 0) {
        throw std::runtime_error(
            fmt::format("{} cannot import xspawn. Install xspawn again.\n{}", own.python, text));
    }
    return json::parse(text.substr(text.rfind("\n{") + 1));
}

finding environment(const installation& own, const json& facts) {
    if (facts.at("xspawn") != XSPAWN_VERSION ||
        (os::this_platform.has_jobs && !fs::exists(own.job_program))) {
        return {grade::problem,
                "the command and the Python package do not match. Install xspawn again."};
    }
    return {grade::ok, fmt::format("xspawn {}, Python {} ({}) on {}{}", XSPAWN_VERSION,
                                   facts.at("python").get<std::string>(), own.python,
                                   facts.at("system").get<std::string>(),
                                   facts.at("libraries").get<std::string>())};
}

finding kernelspec(const json& facts) {
    const std::string cure = "Run `xspawn register`.";
    if (facts.at("kernelspec").is_null()) {
        return {grade::problem, "Jupyter finds no kernel named xspawn. " + cure};
    }
    const std::string folder = facts["kernelspec"].at("folder");
    const std::string program = facts["kernelspec"].at("program");
    if (os::find_program(program, os::own_environment()).empty()) {
        return {grade::problem,
                fmt::format("{} runs {}, which is not there. {}", folder, program, cure)};
    }
    if (!facts["kernelspec"].at("is_ours")) {
        return {grade::note, fmt::format("{} runs {}, which may be another environment's. {}",
                                         folder, program, cure)};
    }
    const std::string why = facts.at("why_ipykernel");
    return {grade::ok, why.empty()
                           ? folder
                           : fmt::format("{}: ipykernel with the extension, as {}", folder, why)};
}

finding system_calls() {
    if (!os::this_platform.has_jobs) {
        return {grade::ok,
                "each template gives one worker; docs/platforms.md has the other differences"};
    }
    std::vector<std::string> lacks;
    if (!os::can_adopt()) {
        lacks.emplace_back("no subreaper, so each template gives only one worker");
    }
    if (!os::open_exit_signal(os::own_pid())) {
        lacks.emplace_back("no pidfd_open, so a death may be seen a quarter of a second late");
    }
    if (!os::shows_exit_codes()) {
        lacks.emplace_back("no exit codes in /proc, so a signal that kills a worker's worker is "
                           "named only if that is waited for");
    }
    if (std::string page(1U << 14U, ' '); !os::write_watch(page).vouches_for(page)) {
        lacks.emplace_back("no tracking of written pages, so large arrays are hashed at each use");
    }
    return lacks.empty() ? finding{grade::ok, "all that xspawn can use"}
                         : finding{grade::note, fmt::format("{}", fmt::join(lacks, "; "))};
}

finding configuration(const installation& own) {
    const auto options = own.options();
    std::string changed;
    for (const auto& each : all_options()) {
        if (const auto [value, source] = options.find(each.name); source != "default") {
            changed += fmt::format("{}{} = {} ({})", changed.empty() ? "" : ", ", each.name, value,
                                   source);
        }
    }
    if (const auto unknown = unknown_variables(os::own_environment()); !unknown.empty()) {
        return {grade::note, unknown.front()};
    }
    return {grade::ok, changed.empty() ? "all options have their defaults" : changed};
}

finding room_in(const fs::path& folder, const char* cure) {
    constexpr std::uintmax_t enough = std::uintmax_t{1} << 30U;
    try {
        const os::private_folder trial(folder);
    } catch (const std::system_error& error) {
        return {grade::problem, fmt::format("{}. {}", error.what(), cure)};
    }
    const auto free = fs::space(folder).available;
    const auto text = fmt::format("{} free in {}", byte_size(free), folder.string());
    return free < enough ? finding{grade::note, "only " + text + ". " + cure}
                         : finding{grade::ok, text};
}

finding job_room() {
    auto folder = jobs::jobs_folder();
    while (!fs::exists(folder)) {
        folder = folder.parent_path();
    }
    return room_in(folder, "Set XSPAWN_STATE_DIR to a folder of yours with room.");
}

finding limits(const json& facts) {
    if (facts.at("open_files").is_null()) {
        return {grade::ok, fmt::format("{} processors", facts.at("processors").get<int>())};
    }
    const std::int64_t files = facts.at("open_files");
    const std::int64_t processes = facts.at("processes");
    const auto text =
        fmt::format("{} processors, {} open files, {} processes", facts.at("processors").get<int>(),
                    files, processes < 0 ? "unlimited" : std::to_string(processes));
    if ((files >= 0 && files < 4096) || (processes >= 0 && processes < 1024)) {
        return {grade::note, text + ". Each worker takes about ten files and a few threads: raise "
                                    "nofile and nproc in /etc/security/limits.conf."};
    }
    return {grade::ok, text};
}

finding logout() {
    if (os::read_file("/etc/systemd/logind.conf").find("\nKillUserProcesses=yes") !=
        std::string::npos) {
        return {grade::note,
                "logind kills your processes at logout, detached jobs too. Run `loginctl "
                "enable-linger`, and start jobs under `systemd-run --user --scope`."};
    }
    return {grade::ok, "logind.conf does not ask for your processes to be killed"};
}

} // namespace

int doctor(const installation& own) {
    relay::console out;
    bool has_problem = false;
    const auto check = [&](const std::string& name, grade if_it_throws,
                           const std::function<finding()>& look) {
        finding found{if_it_throws, ""};
        try {
            found = look();
        } catch (const std::exception& error) {
            found.text = error.what();
        }
        const std::array marks{paint(ink::green, "ok     "), paint(ink::yellow, "note   "),
                               paint(ink::red, "problem")};
        out.write(false,
                  fmt::format("{}  {:<17} {}\n", marks.at(static_cast<std::size_t>(found.level)),
                              name, found.text));
        has_problem |= found.level == grade::problem;
    };
    json facts;
    check("environment", grade::problem, [&] { return environment(own, facts = ask_python(own)); });
    if (!facts.is_null()) {
        check("kernelspec", grade::problem, [&] { return kernelspec(facts); });
        check("limits", grade::problem, [&] { return limits(facts); });
    }
    const bool is_whole = os::this_platform.has_jobs;
    check("system calls", grade::note, system_calls);
    check("configuration", grade::problem, [&] { return configuration(own); });
    if (is_whole) {
        check("shared memory", grade::note, [] {
            auto found = room_in(os::shared_memory_root(),
                                 "Values then go to disk, but DataLoader workers need "
                                 "room there: enlarge it (--shm-size for a container).");
            found.level = std::min(found.level, grade::note);
            return found;
        });
        check("logout", grade::note, logout);
    }
    check("temporary files", grade::problem,
          [] { return room_in(os::temporary_root(), "Set TMPDIR to a folder with room."); });
    check("job folders", grade::problem, job_room);
    check("devices", grade::note, [&] {
        return finding{grade::ok, fmt::format("{} CUDA devices",
                                              ranks::count_gpus(own.job_program, own.python, {}))};
    });
    if (!is_whole) {
        check("jobs", grade::note, [] { return jobs::require_jobs(), finding{}; });
    }
    for (const auto& name : is_whole ? jobs::engine_names() : std::vector<std::string>()) {
        check("engine " + name, grade::note, [&] {
            jobs::check_plan({.python = own.python, .engine = name});
            const auto needed = name == "mpi" ? "mpi4py" : name == "mindspore" ? name : "";
            if (!needed.empty() && !facts.is_null() &&
                facts.at("libraries").get<std::string>().find(needed) == std::string::npos) {
                return finding{
                    grade::note,
                    fmt::format("it can start ranks, but {0} is missing. Install {0}.", needed)};
            }
            return finding{grade::ok, "ready"};
        });
    }
    int code = 0;
    out.write(false, "\n");
    check("self-test", grade::problem, [&] {
        code = run_checks(own, "self_test.txt");
        return code == 0 ? finding{grade::ok, "all passed"}
                         : finding{grade::problem, "please paste all of this into a report"};
    });
    return std::max(code, has_problem ? 1 : 0);
}

} // namespace xspawn::cli
