// Wraps xeus-zmq's server, to add what a kernel in daily use needs:
// - every request gets exactly one reply and one idle status, whatever its handler does;
// - what has been printed goes out before a display, a reply or a prompt;
// - signals reach the main thread only, and never abort it;
// - cells queued behind an error are answered as aborted;
// - background tasks get a turn between cells, and a cell that awaits gets the widgets' messages.
#pragma once

#include "os/process.hpp"
#include "prompter.hpp"
#include "publisher.hpp"
#include "relay/event_loop.hpp"
#include "request.hpp"

#include <xeus/xeus_context.hpp>
#include <xeus/xserver.hpp>

#include <deque>

namespace xspawn::kernel {

class interpreter;

class server final : public xeus::xserver {
public:
    server(xeus::xcontext& context, const xeus::xconfiguration& config,
           json::error_handler_t errors, interpreter& python, relay::event_loop& loop,
           publisher& out, prompter& prompts);

private:
    // The request that a channel's thread is handling.
    struct exchange {
        bool replied = false;
        bool idle = false;
        bool stop_on_error = false;
        std::string started;
        json header;
    };

    xeus::xcontrol_messenger& get_control_messenger_impl() override;
    void send_shell_impl(xeus::xmessage message) override;
    void send_control_impl(xeus::xmessage message) override;
    void send_stdin_impl(xeus::xmessage message) override;
    void publish_impl(xeus::xpub_message message, xeus::channel channel) override;
    void start_impl(xeus::xpub_message message) override;
    void abort_queue_impl(const listener& abort, long polling_interval) override;
    void stop_impl() override;
    void update_config_impl(xeus::xkernel_configuration& config) const override;

    void on_start(int shell_fd);
    void on_shell(xeus::xmessage message);
    void handle(request incoming, xeus::channel channel);
    void answer_from_shell(const xeus::xmessage& request);
    bool read_ahead();
    void abort_queued_cells();
    void pass_comm_messages(const std::function<void(const request&)>& receive,
                            bool only_for_workers);
    void reply(const xeus::xmessage::guid_list& to, const json& request, xeus::channel channel,
               json content);
    void publish_status(const json& request, const char* state);
    exchange& current(xeus::channel channel);

    interpreter& m_python;
    relay::event_loop& m_relay;
    publisher& m_out;
    xeus::xconfiguration m_config;
    std::unique_ptr<xeus::xserver> m_inner;
    std::optional<iopub_socket> m_iopub;
    std::optional<os::signals_blocked> m_blocked;
    std::array<exchange, 2> m_exchanges;
    std::deque<request> m_queue; // Read from the shell socket, and not yet handled.
    const int m_pid = os::own_pid();
};

} // namespace xspawn::kernel
