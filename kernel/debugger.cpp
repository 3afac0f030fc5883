#include "debugger.hpp"

#include <xeus/xsystem.hpp>

#include <filesystem>

namespace xspawn::kernel {
namespace {

using nl::json;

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

xeus::xdebugger_info debugger::get_debugger_info() const {
    return {xeus::get_tmp_hash_seed(), folder_of_cells(), ".py", true, {"Python Exceptions"}, true};
}

std::string debugger::get_cell_temporary_file(const std::string& code) const {
    std::filesystem::create_directories(folder_of_cells());
    return file_of_cell(code);
}

debugger::debugger(xeus::xcontext& context, const xeus::xkernel_configuration& config,
                   const std::string& user, const std::string& session, const json& options)
    : xpyt::debugger(context, config, user, session, options) {
    register_request_handler(
        "richInspectVariables", [this](const json& request) { return render_variable(request); },
        false);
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
