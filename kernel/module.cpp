// xspawn._xeus: the kernel, as a module that xspawn/_programs/kernel.py runs.

#include "debugger.hpp"
#include "interpreter.hpp"
#include "lifetime.hpp"
#include "os/files.hpp"
#include "os/process.hpp"
#include "os/signal_filter.hpp"
#include "server.hpp"
#include "socket_options.hpp"
#include "streams.hpp"

#include <pybind11/pybind11.h>
#include <xeus-zmq/xzmq_context.hpp>
#include <xeus/xhelper.hpp>
#include <xeus/xkernel.hpp>
#include <xeus/xsystem.hpp>

namespace {

using namespace xspawn;

xeus::xconfiguration read_configuration(const std::string& file) {
    auto config = xeus::load_configuration(file);
    // An empty key turns signing off. xeus would make up a key, which no front end has.
    std::visit(
        [](auto& each) {
            if (each.m_key.empty()) {
                each.m_signature_scheme = "none";
            }
        },
        config);
    return config;
}

[[noreturn]] void run(const std::string& connection_file, int& log) {
    const auto config = read_configuration(connection_file);
    const auto secret_key =
        json::parse(os::read_file(connection_file)).value("curve_secretkey", "");
    workers::workspace::remove_abandoned();
    kernel::exit_with_parent();
    kernel::publisher out;
    relay::event_loop loop(out);
    log = kernel::capture_streams(loop);

    kernel::prompter prompts;
    auto owned = std::make_unique<kernel::interpreter>(loop, out, prompts, log);
    auto& interpreter = *owned;
    const auto make_server = [&](auto& context, const auto& configuration, auto errors) {
        const kernel::socket_options options(secret_key);
        return std::make_unique<kernel::server>(context, configuration, errors, interpreter, loop,
                                                out, prompts);
    };
    const auto make_debugger = [&](auto&... /*settings*/) {
        return std::make_unique<kernel::debugger>(interpreter, loop, out);
    };
    // Never destroyed: live widgets refer to it until Python has ended.
    xeus::xkernel jupyter(config, xeus::get_user_name(), xeus::make_zmq_context(), std::move(owned),
                          make_server, xeus::make_in_memory_history_manager(), nullptr,
                          make_debugger, json::object(), json::error_handler_t::replace);
    jupyter.start();
    interpreter.finalize();
    loop.close_workspace();
    kernel::end_subprocesses();
    os::remove_remains_of(os::own_pid());
    std::_Exit(0);
}

} // namespace

PYBIND11_MODULE(_xeus, module) { // NOLINT
    module.def("run", [](const std::string& connection_file) {
        int log = 2;
        try {
            run(connection_file, log);
        } catch (const std::exception& error) {
            os::write_once(log, std::string("xspawn: the kernel failed: ") + error.what() + "\n");
            std::_Exit(1);
        }
    });
}
