// xeus-python's interpreter, with xspawn's shell (shell.py), interrupts, and errors that always
// end in a reply.
#pragma once

#include "relay/hub.hpp"

#include <xeus-python/xinterpreter.hpp>

namespace xspawn::kernel {

using relay::json;

// Thrown by the server when a signal ends the wait for the user's input.
struct input_interrupted : std::exception {};

class interpreter final : public xpyt::interpreter {
public:
    // `log` is a descriptor for the Jupyter server's log.
    interpreter(relay::hub& hub, int log);

    // Threads have no request of their own; theirs is the latest.
    void set_request_context(xeus::xrequest_context context) override;
    // The number that the next cell will get.
    int execution_count() const { return m_execution_count; }
    // Runs Python's handlers for the signals that have come.
    static void handle_signals();
    // Stops the workers, then ends Python as a script's would: exit handlers run, files are
    // flushed.
    void finalize();

private:
    void configure_impl() override;
    void instanciate_ipython_shell() override;
    void execute_request_impl(send_reply_callback reply, int count, const std::string& code,
                              xeus::execute_request_config config, json user_expressions) override;
    json kernel_info_request_impl() override;
    json interrupt_request_impl() override;
    json shutdown_request_impl(bool restart) override;
    const xeus::xrequest_context& get_request_context() const noexcept override;

    json execute(const std::string& code, xeus::execute_request_config config,
                 const json& user_expressions);

    relay::hub& m_hub;
    int m_log;
    std::atomic<int> m_execution_count = 1;
    std::atomic<bool> m_executing = false;
    mutable std::mutex m_context_mutex;
    xeus::xrequest_context m_context;
};

} // namespace xspawn::kernel
