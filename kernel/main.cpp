// xspawn-kernel -f CONNECTION_FILE [IPYTHON_OPTIONS...]

#include "debugger.hpp"
#include "interpreter.hpp"
#include "lifetime.hpp"
#include "os/survey.hpp"
#include "server.hpp"
#include "streams.hpp"

#include <pybind11/embed.h>
#include <xeus-zmq/xzmq_context.hpp>
#include <xeus/xhelper.hpp>
#include <xeus/xkernel.hpp>
#include <xeus/xsystem.hpp>

#include <iostream>
#include <random>

namespace {

using namespace xspawn;
// The interpreter beside this program, whatever is first on PATH. Workers run it.
std::string find_python() {
    const auto name =
        "python" + std::to_string(PY_MAJOR_VERSION) + "." + std::to_string(PY_MINOR_VERSION);
    const auto beside = os::own_program().parent_path() / name;
    return std::filesystem::exists(beside) ? beside.string() : XSPAWN_BUILD_PYTHON;
}

void start_python(const std::string& python, std::span<char*> arguments) {
    PyConfig config;
    PyConfig_InitPythonConfig(&config);
    config.parse_argv = 0;
    config.use_frozen_modules = 0; // The debugger misses breakpoints in them, and says so.
    // Python would choose a seed too, but then nobody could give it to the workers.
    const char* chosen = std::getenv("PYTHONHASHSEED");
    if (chosen == nullptr || std::isdigit(*chosen) == 0) {
        config.use_hash_seed = 1;
        config.hash_seed = std::max(std::random_device()(), 1U);
        const auto option = L"xspawn_hash_seed=" + std::to_wstring(config.hash_seed);
        PyWideStringList_Append(&config.xoptions, option.c_str());
    }
    PyConfig_SetBytesString(&config, &config.program_name, python.c_str());
    py::initialize_interpreter(&config, static_cast<int>(arguments.size()), arguments.data(),
                               false);
}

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

[[noreturn]] void run(const std::string& connection_file, std::span<char*> arguments, int& log) {
    std::signal(SIGINT, SIG_IGN); // Until the shell is there to take it.
    const auto config = read_configuration(connection_file);
    workers::workspace::remove_abandoned();
    kernel::exit_with_parent();
    kernel::publisher out;
    relay::event_loop loop(out);
    log = kernel::capture_streams(loop);
    const auto python = find_python();
    start_python(python, arguments);

    kernel::prompter prompts;
    auto owned = std::make_unique<kernel::interpreter>(loop, out, prompts, log);
    auto& interpreter = *owned;
    const auto make_server = [&](auto& context, const auto& configuration, auto errors) {
        return std::make_unique<kernel::server>(context, configuration, errors, interpreter, loop,
                                                out, prompts);
    };
    const auto make_debugger = [](auto&... settings) {
        return std::make_unique<kernel::debugger>(settings...);
    };
    // Never destroyed: live widgets refer to it until Python has ended.
    xeus::xkernel jupyter(config, xeus::get_user_name(), xeus::make_zmq_context(), std::move(owned),
                          make_server, xeus::make_in_memory_history_manager(), nullptr,
                          make_debugger, {{"python", python}}, json::error_handler_t::replace);
    jupyter.start();
    interpreter.finalize();
    loop.close_workspace();
    kernel::end_subprocesses();
    std::_Exit(0);
}

} // namespace

int main(int argc, char** argv) {
    int log = 2;
    try {
        if (xeus::should_print_version(argc, argv)) {
            std::cout << "xspawn " XSPAWN_VERSION "\n";
            return 0;
        }
        std::vector arguments(argv, argv + argc); // xeus takes its own out of argv.
        const auto connection_file = xeus::extract_filename(argc, argv);
        if (connection_file.empty() || !std::filesystem::exists(connection_file)) {
            std::cerr << "usage: xspawn-kernel -f CONNECTION_FILE [IPYTHON_OPTIONS...]\n"
                         "Jupyter starts this program when you choose \"Python (xspawn)\".\n";
            return 2;
        }
        run(connection_file, arguments, log);
    } catch (const std::exception& error) {
        ::dprintf(log, "xspawn: the kernel failed: %s\n", error.what());
        std::_Exit(1);
    }
}
