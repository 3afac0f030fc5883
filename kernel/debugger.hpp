// Answers the front end's debug requests, in the control thread. Most go to debugpy. Those about
// live objects go to xspawn/_kernel/debugging.py. While a worker stands at a breakpoint, the
// requests go to that worker, where xspawn/_workers/inside/gutter.py answers them.
//
// xeus-python 0.18.3's debugger cannot serve. It runs Python in the control thread, where debugpy
// then stops it with all other threads; and it picks one of 223 ports long before it listens there.
#pragma once

#include "debug_adapter.hpp"
#include "publisher.hpp"
#include "relay/event_loop.hpp"

#include <xeus/xdebugger.hpp>

namespace xspawn::kernel {

class interpreter;

// In a folder named as ipykernel's is, by which libraries know a cell's code.
std::string file_of_cell(const std::string& code);
// While there are breakpoints it holds them, by path, as the front end has given them.
std::string breakpoints_file();

class debugger final : public xeus::xdebugger {
public:
    debugger(interpreter& python, relay::event_loop& loop, publisher& out);

private:
    json process_request_impl(const json& header, const json& request) override;
    json answer(const json& request);
    json answer_when_started(const json& request);

    void start();
    json disconnect(const json& request);
    json describe();
    json set_breakpoints(const json& request);
    void write_breakpoints() const;
    json stack_trace(const json& request);
    json variables(const json& request);
    json render_variable(const json& request);
    json copy_to_globals(const json& request);
    // Sends debugpy another request, and returns its response as that to the front end's.
    json ask_instead(const json& request, const std::string& command, json arguments);
    // Nothing if no worker is stopped, or if the request is about the kernel's own stop.
    std::optional<json> ask_worker(const json& request);
    void on_event(const json& event);
    bool is_stopped();

    interpreter& m_python;
    relay::event_loop& m_relay;
    publisher& m_out;
    bool m_is_listening = false;
    json m_breakpoints = json::object();
    std::mutex m_mutex;             // For the two that follow, which events use too.
    json m_parent = json::object(); // The header of the latest request.
    std::set<int> m_stopped_threads;
    std::optional<debug_adapter> m_adapter; // While the debugger is on.
};

} // namespace xspawn::kernel
