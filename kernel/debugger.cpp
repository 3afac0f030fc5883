#include "debugger.hpp"

#include "interpreter.hpp"
#include "os/files.hpp"

#include <xeus/xsystem.hpp>

#include <filesystem>

namespace xspawn::kernel {
namespace {

namespace fs = std::filesystem;

// A number tells whose thread, frame or variable it is. debugpy counts up from 1.
constexpr int first_global = 1 << 29;  // As in debugging.py: the globals while nothing is stopped.
constexpr int worker_thread = 1 << 30; // A worker's frames and variables have those above.

std::string folder_of_cells() {
    return xeus::get_tmp_prefix("ipykernel");
}

bool is_for_workers_too(const std::string& command) {
    constexpr std::array commands{
        "threads",  "stackTrace", "scopes", "variables", "evaluate",
        "continue", "next",       "stepIn", "stepOut",   "richInspectVariables"};
    return std::ranges::find(commands, command) != commands.end();
}

// 0 if the request has no such argument.
std::int64_t number_in(const json& request, const char* name) {
    const auto arguments = request.value("arguments", json());
    const bool has_it = arguments.contains(name) && arguments[name].is_number_integer();
    return has_it ? arguments[name].get<std::int64_t>() : 0;
}

json dump_cell(const json& request) {
    const std::string code = request.at("arguments").at("code");
    const auto path = file_of_cell(code);
    fs::create_directories(folder_of_cells());
    os::replace_file(path, code);
    return debug_success(request, {{"sourcePath", path}});
}

json read_source(const json& request) {
    const std::string path = request.at("arguments").at("source").at("path");
    if (!fs::is_regular_file(path)) {
        return debug_failure(request, "source unavailable");
    }
    return debug_success(request, {{"content", os::read_file(path)}});
}

} // namespace

std::string file_of_cell(const std::string& code) {
    return xeus::get_cell_tmp_file(folder_of_cells(), code, ".py");
}

std::string breakpoints_file() {
    return folder_of_cells() + "breakpoints.json";
}

debugger::debugger(interpreter& python, relay::event_loop& loop, publisher& out)
    : m_python(python), m_relay(loop), m_out(out) {}

json debugger::process_request_impl(const json& header, const json& request) {
    {
        const std::scoped_lock lock(m_mutex);
        m_parent = header;
    }
    try {
        return answer(request);
    } catch (const std::exception& error) {
        return debug_failure(request, error.what());
    }
}

json debugger::answer(const json& request) {
    const std::string command = request.at("command");
    const auto reference = number_in(request, "variablesReference");
    if (reference >= first_global && reference < worker_thread) {
        return debug_success(request, m_python.ask_debugging("list_children", reference));
    }
    if (is_for_workers_too(command)) {
        if (auto response = ask_worker(request)) {
            return std::move(*response);
        }
    }
    if (command == "debugInfo") {
        return debug_success(request, describe());
    }
    if (command == "inspectVariables") {
        return debug_success(request, m_python.ask_debugging("list_globals"));
    }
    if (command == "richInspectVariables") {
        return render_variable(request);
    }
    if (command == "modules") {
        return debug_success(request, m_python.ask_debugging("list_modules"));
    }
    if (command == "initialize" && !m_adapter) {
        start();
    }
    return m_adapter ? answer_when_started(request) : debug_failure(request, "the debugger is off");
}

json debugger::answer_when_started(const json& request) {
    const std::string command = request.at("command");
    if (command == "attach") {
        auto complete = request;
        complete["arguments"].update(m_python.ask_debugging("attach_arguments"));
        return m_adapter->attach(complete);
    }
    if (command == "configurationDone") {
        return debug_success(request); // It has been sent with `attach`.
    }
    if (command == "dumpCell") {
        return dump_cell(request);
    }
    if (command == "source") {
        return read_source(request);
    }
    if (command == "setBreakpoints") {
        return set_breakpoints(request);
    }
    if (command == "stackTrace") {
        return stack_trace(request);
    }
    if (command == "variables") {
        return variables(request);
    }
    if (command == "copyToGlobals") {
        return copy_to_globals(request);
    }
    if (command == "disconnect") {
        return disconnect(request);
    }
    return m_adapter->ask(request);
}

void debugger::start() {
    if (!m_is_listening) {
        // debugpy traces the thread that starts it, so this waits for the main thread.
        const auto reply = get_control_messenger().send_to_shell(json::object());
        if (reply.contains("error")) {
            throw std::runtime_error(reply["error"]);
        }
        m_is_listening = true;
    }
    os::descriptor socket(m_python.ask_debugging("connect").get<int>());
    m_adapter.emplace(std::move(socket), [this](const json& event) { on_event(event); });
}

json debugger::disconnect(const json& request) {
    m_breakpoints.clear();
    write_breakpoints();
    if (m_relay.debugged_worker()) {
        ask_worker({{"command", "disconnect"}, {"arguments", {{"threadId", worker_thread}}}});
    }
    auto response = m_adapter->ask(request);
    m_adapter.reset();
    m_stopped_threads.clear();
    m_python.ask_debugging("disconnect");
    return response;
}

json debugger::describe() {
    auto breakpoints = json::array();
    for (const auto& [path, marks] : m_breakpoints.items()) {
        breakpoints.push_back({{"source", path}, {"breakpoints", marks}});
    }
    std::unique_lock lock(m_mutex);
    auto stopped = m_stopped_threads;
    lock.unlock();
    if (m_relay.debugged_worker()) {
        stopped.insert(worker_thread);
    }
    return {{"isStarted", m_adapter.has_value()},
            {"hashMethod", "Murmur2"},
            {"hashSeed", xeus::get_tmp_hash_seed()},
            {"tmpFilePrefix", folder_of_cells()},
            {"tmpFileSuffix", ".py"},
            {"breakpoints", breakpoints},
            {"stoppedThreads", stopped},
            {"richRendering", true},
            {"exceptionPaths", json::array({"Python Exceptions"})},
            {"copyToGlobals", true}};
}

json debugger::set_breakpoints(const json& request) {
    const auto& arguments = request.at("arguments");
    const std::string path = arguments.at("source").at("path");
    auto marks = arguments.at("breakpoints");
    auto response = m_adapter->ask(request);
    // debugpy moves a breakpoint that is on a line without code.
    const auto placed = response.value("/body/breakpoints"_json_pointer, json::array());
    for (std::size_t at = 0; at < std::min(marks.size(), placed.size()); ++at) {
        marks[at]["line"] = placed[at].value("line", marks[at].at("line"));
    }
    if (marks.empty()) {
        m_breakpoints.erase(path);
    } else {
        m_breakpoints[path] = std::move(marks);
    }
    write_breakpoints();
    return response;
}

void debugger::write_breakpoints() const {
    if (m_breakpoints.empty()) {
        fs::remove(breakpoints_file());
    } else {
        fs::create_directories(folder_of_cells());
        os::replace_file(breakpoints_file(), m_breakpoints.dump());
    }
}

json debugger::stack_trace(const json& request) {
    auto response = m_adapter->ask(request);
    if (response.contains("/body/stackFrames"_json_pointer)) {
        // The main thread's outermost frame is the kernel's `python -c`.
        auto& frames = response["body"]["stackFrames"];
        if (!frames.empty() && frames.back().value("/source/path"_json_pointer, "") == "<string>") {
            frames.erase(frames.size() - 1);
        }
    }
    return response;
}

json debugger::variables(const json& request) {
    auto response = m_adapter->ask(request);
    if (response.contains("/body/variables"_json_pointer)) {
        auto& found = response["body"]["variables"];
        found = m_python.ask_debugging("without_ipythons", found);
    }
    return response;
}

json debugger::render_variable(const json& request) {
    const auto& arguments = request.at("arguments");
    const auto& name = arguments.at("variableName");
    const auto expression = m_python.ask_debugging("expression_for", name);
    if (expression.is_null() || !is_stopped()) {
        return debug_success(request, m_python.ask_debugging("render_global", name));
    }
    auto response = ask_instead(request, "evaluate",
                                {{"expression", expression},
                                 {"frameId", arguments.at("frameId")},
                                 {"context", "clipboard"}});
    if (response.at("success") == true) {
        response["body"] = m_python.ask_debugging("unquote", response.at("body").at("result"));
    }
    return response;
}

json debugger::copy_to_globals(const json& request) {
    const auto& arguments = request.at("arguments");
    // A JSON string is a Python string too.
    const auto target = "globals()[" + arguments.at("dstVariableName").dump() + "]";
    return ask_instead(request, "setExpression",
                       {{"expression", target},
                        {"value", arguments.at("srcVariableName")},
                        {"frameId", arguments.at("srcFrameId")}});
}

json debugger::ask_instead(const json& request, const std::string& command, json arguments) {
    auto other = request;
    other["command"] = command;
    other["arguments"] = std::move(arguments);
    auto response = m_adapter->ask(other);
    response["command"] = request.at("command");
    return response;
}

std::optional<json> debugger::ask_worker(const json& request) {
    bool is_named = false;
    for (const auto* name : {"threadId", "frameId", "variablesReference"}) {
        is_named |= number_in(request, name) >= worker_thread;
    }
    const auto worker = m_relay.debugged_worker();
    if (!is_named && (!worker || is_stopped())) {
        return std::nullopt;
    }
    auto response = debug_failure(request, "the worker has gone on, or has ended");
    if (os::packet answer;
        worker && os::deliver(worker.get(), request.dump()) && os::collect(worker.get(), answer)) {
        response.erase("message");
        response.update(json::parse(answer.data));
    } else if (!worker) { // A killed one could not say so itself.
        const json body{{"threadId", worker_thread}, {"allThreadsContinued", false}};
        const json event{{"type", "event"}, {"seq", 0}, {"event", "continued"}, {"body", body}};
        m_relay.connect()(relay::request::post, m_relay.cell(),
                          relay::event::show("debug_event", event));
    }
    return response;
}

void debugger::on_event(const json& event) {
    const auto kind = event.value("event", "");
    const std::scoped_lock lock(m_mutex);
    if (kind == "stopped") {
        m_stopped_threads.insert(event.at("body").value("threadId", 0));
    } else if (kind == "continued" && event.at("body").value("allThreadsContinued", true)) {
        m_stopped_threads.clear();
    } else if (kind == "continued") {
        m_stopped_threads.erase(event.at("body").value("threadId", 0));
    }
    m_out.send(m_parent, "debug_event", event);
}

bool debugger::is_stopped() {
    const std::scoped_lock lock(m_mutex);
    return !m_stopped_threads.empty();
}

} // namespace xspawn::kernel
