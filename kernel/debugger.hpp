// xeus-python's debugger, with "render variable" done here: its own calls Python without the lock,
// which crashes the kernel. While a worker stands at a breakpoint, the requests go to that worker,
// where xspawn/_workers/inside/gutter.py answers them. Read against xeus-python 0.18.3.
#pragma once

#include "relay/event_loop.hpp"

#include <pybind11/pybind11.h>
#include <xeus-python/xdebugger.hpp>

namespace xspawn::kernel {

// In a folder named as ipykernel's is, by which libraries know a cell's code.
std::string file_of_cell(const std::string& code);
// While there are breakpoints it holds them, by path, as the front end has given them.
std::string breakpoints_file();

class debugger final : public xpyt::debugger {
public:
    debugger(xeus::xcontext& context, const xeus::xkernel_configuration& config,
             const std::string& user, const std::string& session, const nl::json& options,
             relay::event_loop& loop);

private:
    xeus::xdebugger_info get_debugger_info() const override;
    std::string get_cell_temporary_file(const std::string& code) const override;
    nl::json render_variable(const nl::json& request);
    nl::json set_breakpoints(const nl::json& request);
    void write_breakpoints() const;
    // Nothing if no worker is stopped, or if the request is about the kernel's own stop.
    std::optional<nl::json> ask_worker(const nl::json& request);
    void share_with_workers(const char* command, const request_handler_t& otherwise);

    relay::event_loop& m_relay;
    nl::json m_breakpoints = nl::json::object();
};

} // namespace xspawn::kernel
