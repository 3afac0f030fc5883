#include "base/digest.hpp"
#include "base/text.hpp"
#include "cli/kernel_client.hpp"
#include "cli/notebook_file.hpp"
#include "cli/run.hpp"
#include "jobs/engine.hpp"
#include "os/program.hpp"
#include "relay/console.hpp"

#include <fmt/format.h>

namespace xspawn::cli {
namespace {

bool has_tag(const json& cell, const char* tag) {
    const auto tags = cell["metadata"].value("tags", json::array());
    return std::find(tags.begin(), tags.end(), tag) != tags.end();
}

// JSON's strings and numbers are Python's too.
std::string launch_line(const run_request& request) {
    const auto& plan = request.plan;
    const json arguments = std::vector(plan.command.begin() + 1, plan.command.end());
    auto line = fmt::format("xspawn.launch({}, {}, nprocs={}", request.entry, arguments.dump(),
                            plan.nprocs);
    const json given = plan;
    const json usual = jobs::manifest();
    for (const std::string name :
         {"engine", "variables", "timeout", "max_restarts", "nnodes", "address", "rdzv_endpoint",
          "rdzv_backend", "engine_args", "batch", "name", "grace"}) {
        if (given[name] != usual[name]) {
            line += fmt::format(", {}={}", name == "variables" ? "env" : name,
                                name == "batch" ? "True" : given[name].dump());
        }
    }
    return "import xspawn\n\n" +
           (request.detach ? "print(" + line + ", detach=True).id)" : line + ")");
}

std::string export_line(const run_request& request) {
    return fmt::format("__import__('xspawn').export({}, {}, overwrite={}, check={});",
                       request.entry, json(fs::absolute(request.script)).dump(),
                       request.overwrites ? "True" : "False", request.checks ? "True" : "False");
}

void check_request(const run_request& request) {
    const auto& entry = request.entry;
    if (!std::ranges::all_of(entry, [](char c) { return is_identifier_byte(c) || c == '.'; })) {
        throw usage_error("--entry takes the name of a function, not '" + entry + "'");
    }
    if (request.detach) {
        jobs::require_jobs();
    }
    if (!entry.empty()) {
        jobs::check_plan(request.plan); // Before the cells, which may take long.
    }
    if (const auto& output = request.output;
        !output.empty() &&
        (fs::is_directory(output) || !fs::is_directory(fs::absolute(output).parent_path()))) {
        throw usage_error("--output must name a file in a folder that exists, not " + output);
    }
}

class notebook_run {
public:
    notebook_run(json& cells, const run_request& request)
        : m_cells(cells), m_request(request), m_recorder(cells), m_console(request.detach ? 2 : 1) {
    }

    int run(const installation& own) {
        kernel_client kernel(own, [this](const auto& id, const auto& type, json content) {
            on_message(id, type, std::move(content));
        });
        auto setup =
            fmt::format("__import__('sys').argv[:] = {}", json(m_request.plan.command).dump());
        if (m_request.entry.empty()) {
            setup += fmt::format("; __import__('os').environ.update({})",
                                 json(m_request.plan.variables).dump());
        }
        kernel.execute("setup", setup, true);
        if (m_request.entry.empty() && m_request.plan.timeout > 0) {
            kernel.set_deadline(m_request.plan.timeout);
        }
        for (std::size_t at = 0; at < m_cells.size() && kernel.signal() == 0; ++at) {
            const auto& cell = m_cells[at];
            const std::string source = cell["source"];
            if (cell["cell_type"] != "code" || has_tag(cell, "skip-execution") ||
                source.find_first_not_of(" \t\n") == source.npos) {
                continue;
            }
            m_running = at;
            ++m_execution_count;
            const auto reply = kernel.execute(std::to_string(at), source);
            m_console.clear();
            if (kernel.signal() == 0 && reply["status"] != "ok" &&
                !has_tag(cell, "raises-exception")) {
                return fail(at, reply);
            }
        }
        if (kernel.signal() == os::sigalrm) {
            m_console.write(true,
                            fmt::format("xspawn: cell {} of {} had not finished after {:g} s.\n",
                                        m_execution_count, m_request.plan.command.front(),
                                        m_request.plan.timeout));
            return 124;
        }
        return kernel.signal() != 0 ? os::exit_code_of(kernel.signal()) : 0;
    }

    void finish() { m_recorder.finish(); }

private:
    bool is_launch(std::size_t cell) const {
        return !m_request.entry.empty() && cell + 1 == m_cells.size();
    }

    int fail(std::size_t cell, const json& reply) {
        const auto name = reply.value("ename", "");
        const auto value = reply.value("evalue", "");
        if (name == "SystemExit" && value.size() < 4 &&
            value.find_first_not_of("0123456789") == value.npos) {
            return value.empty() ? 0 : std::stoi(value);
        }
        m_console.write(
            true, is_launch(cell)
                      ? fmt::format("xspawn: the {} of {} failed.\n",
                                    m_request.script.empty() ? "launch" : "export", m_request.entry)
                      : fmt::format("xspawn: cell {} of {} failed, and the rest was not run.\n",
                                    m_execution_count, m_request.plan.command.front()));
        return 1;
    }

    void on_message(const std::string& id, const std::string& type, json content) {
        const bool is_cells = !id.empty() && id.find_first_not_of("0123456789") == id.npos;
        const auto cell = is_cells ? std::optional<std::size_t>(std::stoul(id)) : m_running;
        if (!cell || type.starts_with("comm_")) { // There is no page for a widget to be on.
            return;
        }
        if (m_request.detach && is_launch(*cell) && content.value("name", "") == "stdout") {
            relay::console().publish(0, type, content); // The job's id.
        } else {
            m_console.publish(0, type, content);
        }
        if (!m_request.output.empty()) {
            m_recorder.record(*cell, type, std::move(content));
        }
    }

    json& m_cells;
    const run_request& m_request;
    output_recorder m_recorder;
    relay::console m_console;
    std::optional<std::size_t> m_running;
    int m_execution_count = 0; // The N of the running cell's In[N], which tracebacks show.
};

} // namespace

int run_notebook(const installation& own, const run_request& request) {
    const auto path = fs::absolute(request.plan.command.front());
    auto notebook = read_notebook(own, request.plan.command.front());
    check_request(request);
    const auto output = request.output.empty() ? fs::path() : fs::absolute(request.output);
    if (!request.entry.empty()) {
        notebook["cells"].push_back(
            {{"cell_type", "code"},
             {"id", random_id().substr(0, 8)},
             {"metadata", json::object()},
             {"source", request.script.empty() ? launch_line(request) : export_line(request)},
             {"execution_count", nullptr},
             {"outputs", json::array()}});
    }
    // The kernel runs where the notebook is, as in Jupyter.
    if (const auto state = os::own_environment()["XSPAWN_STATE_DIR"]; !state.empty()) {
        os::set_variable("XSPAWN_STATE_DIR", fs::absolute(state).string());
    }
    fs::current_path(path.parent_path());
    os::catch_signals({SIGINT, SIGTERM, os::sighup});
    notebook_run running(notebook["cells"], request);
    const auto save = [&] {
        if (!output.empty()) {
            running.finish();
            write_notebook(output, notebook);
        }
    };
    int code = 1;
    try {
        code = running.run(own);
    } catch (const std::exception&) {
        save();
        throw;
    }
    save();
    return code;
}

} // namespace xspawn::cli
