// xeus-python's interpreter, driving xspawn's shell (the xspawn._kernel package) in place of its
// own. Errors always end in a reply. Only the main thread calls it, but for the control requests.
#pragma once

#include "prompter.hpp"
#include "relay/event_loop.hpp"
#include "request.hpp"
#include "side_output.hpp"

#include <xeus-python/xinterpreter.hpp>

namespace xspawn::kernel {

class interpreter final : public xpyt::interpreter {
public:
    // Calls its first argument with each comm message that is waiting, or with those for workers.
    using comm_source =
        std::function<void(const std::function<void(const request&)>&, bool only_for_workers)>;

    // `log` is a descriptor for the Jupyter server's log.
    interpreter(relay::event_loop& loop, publisher& out, prompter& prompts, int log);

    // Whether the shell, and not xeus, answers messages of this type.
    static bool answers(std::string_view type);
    // These two go around each such message, and each execute_request.
    void begin(const request& incoming);
    void end() noexcept;
    // The content of the reply.
    json answer();

    // A cell that awaits turns to `source` whenever the descriptor is readable.
    void connect_comms(int shell_fd, const comm_source& source);
    // For the control thread: calls a method of xspawn/_kernel/debugging.py, unseen by debugpy.
    json ask_debugging(const char* method, const json& argument = nullptr);

    // Runs those background tasks that are ready.
    void give_tasks_a_turn();
    // Runs background tasks and signal handlers until one of these descriptors is readable.
    void idle(std::span<const int> fds);
    // Whether the user's code has asked the kernel to end.
    bool is_leaving() const { return m_leaving; }
    // The number that the next cell will get.
    int execution_count() const { return m_execution_count; }
    // Stops the workers, then ends Python as a script's would: exit handlers run, files are
    // flushed.
    void finalize();

private:
    void configure_impl() override;
    void execute_request_impl(send_reply_callback reply, int count, const std::string& code,
                              xeus::execute_request_config config, json user_expressions) override;
    json kernel_info_request_impl() override;
    json internal_request_impl(const json& content) override;
    json interrupt_request_impl() override;
    json shutdown_request_impl(bool restart) override;
    void set_request_context(xeus::xrequest_context context) override;
    const xeus::xrequest_context& get_request_context() const noexcept override;

    py::object make_host();
    void publish(const std::string& parent, const std::string& type, const std::string& content,
                 const std::string& metadata, const py::list& buffers);
    std::string ask(const std::string& prompt, bool password);
    void drain();
    void note_state();
    json execute(const std::string& code, xeus::execute_request_config config,
                 const json& user_expressions);
    void log(const char* what, const std::exception& error) const;

    relay::event_loop& m_relay;
    publisher& m_out;
    prompter& m_prompts;
    side_output m_side_output;
    int m_log;
    py::object m_kernel;
    int m_execution_count = 1;
    bool m_leaving = false;
    std::atomic<bool> m_busy = false;
    mutable std::mutex m_context_mutex;
    xeus::xrequest_context m_context; // Of the latest execute_request.
};

} // namespace xspawn::kernel
