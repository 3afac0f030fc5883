#include "debugger.hpp"

#include "os/files.hpp"

#include <xeus/xsystem.hpp>

#include <filesystem>

namespace xspawn::kernel {
namespace {

using nl::json;

// A worker's thread has this number, and its frames and variables have those above.
constexpr int worker_thread = 1 << 30;

std::string folder_of_cells() {
    return xeus::get_tmp_prefix("ipykernel");
}

// Calls a function of xspawn/_kernel/variables.py.
std::string call(const char* function, const std::string& argument) {
    const py::gil_scoped_acquire held;
    const auto variables = py::module_::import("xspawn._kernel.variables");
    return variables.attr(function)(argument).cast<std::string>();
}

} // namespace

std::string file_of_cell(const std::string& code) {
    return xeus::get_cell_tmp_file(folder_of_cells(), code, ".py");
}

std::string breakpoints_file() {
    return folder_of_cells() + "breakpoints.json";
}

xeus::xdebugger_info debugger::get_debugger_info() const {
    return {xeus::get_tmp_hash_seed(), folder_of_cells(), ".py", true, {"Python Exceptions"}, true};
}

std::string debugger::get_cell_temporary_file(const std::string& code) const {
    std::filesystem::create_directories(folder_of_cells());
    return file_of_cell(code);
}

debugger::debugger(xeus::xcontext& context, const xeus::xkernel_configuration& config,
                   const std::string& user, const std::string& session, const json& options,
                   relay::event_loop& loop)
    : xpyt::debugger(context, config, user, session, options), m_relay(loop) {
    const auto handle = [this](const char* command, bool if_started, auto answer) {
        register_request_handler(command, answer, if_started);
    };
    handle("richInspectVariables", false, [this](const json& request) {
        const auto reply = ask_worker(request);
        return reply ? *reply : render_variable(request);
    });
    handle("debugInfo", false, [this](const json& request) {
        auto reply = debug_info_request(request);
        if (m_relay.debugged_worker()) {
            reply["body"]["stoppedThreads"].push_back(worker_thread);
        }
        return reply;
    });
    handle("setBreakpoints", true,
           [this](const json& request) { return set_breakpoints(request); });
    handle("disconnect", true, [this](const json& request) {
        m_breakpoints.clear();
        write_breakpoints();
        ask_worker(request);
        return forward_message(request);
    });
    share_with_workers("stackTrace", [this](const json& all) { return stack_trace_request(all); });
    share_with_workers("variables", [this](const json& all) { return variables_request(all); });
    for (const auto* command :
         {"threads", "scopes", "evaluate", "continue", "next", "stepIn", "stepOut"}) {
        share_with_workers(command, [this](const json& all) { return forward_message(all); });
    }
}

void debugger::share_with_workers(const char* command, const request_handler_t& otherwise) {
    const auto answer = [this, otherwise](const json& request) {
        const auto reply = ask_worker(request);
        return reply ? *reply : otherwise(request);
    };
    register_request_handler(command, answer, true);
}

std::optional<json> debugger::ask_worker(const json& request) {
    const auto arguments = request.value("arguments", json());
    bool is_named = false;
    for (const auto* name : {"threadId", "frameId", "variablesReference"}) {
        is_named |= arguments.contains(name) && arguments[name] >= worker_thread;
    }
    const auto worker = m_relay.debugged_worker();
    if (!is_named && (!worker || !get_stopped_threads().empty())) {
        return std::nullopt;
    }
    json reply{{"type", "response"},
               {"request_seq", request.at("seq")},
               {"command", request.at("command")},
               {"success", false},
               {"message", "the worker has gone on, or has ended"}};
    if (os::packet answer;
        worker && os::deliver(worker.get(), request.dump()) && os::collect(worker.get(), answer)) {
        reply.erase("message");
        reply.update(json::parse(answer.data));
    } else if (!worker) { // A killed one could not say so itself.
        const json body{{"threadId", worker_thread}, {"allThreadsContinued", false}};
        const json event{{"type", "event"}, {"seq", 0}, {"event", "continued"}, {"body", body}};
        m_relay.connect()(relay::request::post, m_relay.cell(),
                          relay::event::show("debug_event", event));
    }
    return reply;
}

json debugger::set_breakpoints(const json& request) {
    const auto& arguments = request.at("arguments");
    const std::string path = arguments.at("source").at("path");
    m_breakpoints[path] = arguments.at("breakpoints");
    if (m_breakpoints[path].empty()) {
        m_breakpoints.erase(path);
    }
    write_breakpoints();
    return set_breakpoints_request(request);
}

void debugger::write_breakpoints() const {
    if (m_breakpoints.empty()) {
        std::filesystem::remove(breakpoints_file());
    } else {
        std::filesystem::create_directories(folder_of_cells());
        os::replace_file(breakpoints_file(), m_breakpoints.dump());
    }
}

json debugger::render_variable(const json& request) {
    const auto& arguments = request.at("arguments");
    json reply{{"type", "response"},
               {"request_seq", request.at("seq")},
               {"command", request.at("command")},
               {"success", true},
               {"body", {{"data", json::object()}, {"metadata", json::object()}}}};
    const auto expression = call("expression_for", arguments.at("variableName"));
    if (expression.empty()) {
        return reply; // A heading, such as "special variables".
    }
    if (get_stopped_threads().empty()) {
        reply["body"] = json::parse(call("render_global", arguments.at("variableName")));
        return reply;
    }
    const auto answer = forward_message({{"type", "request"},
                                         {"command", "evaluate"},
                                         {"seq", request.at("seq").get<int>() + 1},
                                         {"arguments",
                                          {{"expression", expression},
                                           {"frameId", arguments.at("frameId")},
                                           {"context", "clipboard"}}}});
    reply["success"] = answer.at("success");
    if (reply["success"] == true) {
        reply["body"] = json::parse(call("unquote", answer.at("body").at("result")));
    }
    return reply;
}

} // namespace xspawn::kernel
