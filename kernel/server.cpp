#include "server.hpp"

#include "interpreter.hpp"
#include "receiving.hpp"
#include "shell_runner.hpp"
#include "streams.hpp"

#include <xeus-zmq/xcontrol_default_runner.hpp>
#include <xeus-zmq/xserver_zmq_split.hpp>

namespace xspawn::kernel {
namespace {

constexpr std::string_view request_suffix = "_request";

std::string type_of(const json& header) {
    const auto found = header.find("msg_type");
    return found != header.end() && found->is_string() ? found->get<std::string>() : "";
}

bool is_comm_message(const request& each) {
    const auto type = type_of(each.message.header());
    return type == "comm_open" || type == "comm_msg" || type == "comm_close";
}

// xspawn/_workers/inboxes.py gives the comms of workers such ids.
bool is_for_worker(const request& each) {
    const auto& content = each.message.content();
    const auto id = content.find("comm_id");
    return is_comm_message(each) && id != content.end() && id->is_string() &&
           id->get_ref<const std::string&>().starts_with("xspawn");
}

json with_count(json content, int count) {
    content["execution_count"] = count;
    return content;
}

} // namespace

server::server(xeus::xcontext& context, const xeus::xconfiguration& config,
               json::error_handler_t errors, interpreter& python, relay::event_loop& loop,
               publisher& out, prompter& prompts)
    : m_python(python), m_relay(loop), m_out(out), m_config(config) {
    m_inner = xeus::make_xserver_shell(
        context, config, errors, std::make_unique<xeus::xcontrol_default_runner>(),
        std::make_unique<shell_runner>(python, [this](int shell_fd) { on_start(shell_fd); }));
    m_iopub.emplace(context, config);
    m_inner->register_shell_listener([this](xeus::xmessage m) { on_shell(std::move(m)); });
    m_inner->register_control_listener(
        [this](xeus::xmessage m) { handle({std::move(m)}, xeus::channel::CONTROL); });
    m_inner->register_internal_listener(
        [this](json m) { return notify_internal_listener(std::move(m)); });
    prompts.connect(*m_inner);
}

server::exchange& server::current(xeus::channel channel) {
    return m_exchanges.at(static_cast<std::size_t>(channel));
}

void server::on_start(int shell_fd) {
    m_blocked.reset();
    m_python.connect_comms(shell_fd, [this](const auto&... all) { pass_comm_messages(all...); });
}

void server::on_shell(xeus::xmessage message) {
    m_queue.push_back({std::move(message), take_received_content()});
    while (!m_queue.empty()) {
        auto next = std::move(m_queue.front());
        m_queue.pop_front();
        const auto header = next.message.header();
        if (type_of(header) != "execute_request") {
            handle(std::move(next), xeus::channel::SHELL);
        } else if (next.is_behind_error || m_python.is_leaving()) {
            publish_status(header, "busy");
            reply(next.message.identities(), header, xeus::channel::SHELL, {{"status", "aborted"}});
            publish_status(header, "idle");
        } else {
            handle(std::move(next), xeus::channel::SHELL);
            m_python.give_tasks_a_turn();
            if (os::own_pid() != m_pid) {
                std::_Exit(0); // The child of an os.fork() in a background task.
            }
        }
    }
}

void server::handle(request incoming, xeus::channel channel) {
    auto& request = incoming.message;
    const auto header = request.header();
    const auto sender = request.identities();
    const auto type = type_of(header);
    const auto& content = request.content();
    const auto flag = [&](const char* name, bool standard) {
        return content.is_object() && content.contains(name) ? content[name] == true : standard;
    };
    current(channel) = {.stop_on_error = flag("stop_on_error", true) && !flag("silent", false),
                        .started = xeus::iso8601_now(),
                        .header = header};
    const bool on_shell = channel == xeus::channel::SHELL;
    const bool in_python = on_shell && (type == "execute_request" || interpreter::answers(type));
    std::string problem = "the kernel could not handle this " + type;
    std::optional<notes_to_log> notes;
    try {
        if (in_python) {
            m_python.begin(incoming);
        } else {
            notes.emplace();
        }
        if (!on_shell) {
            notify_control_listener(std::move(request));
        } else if (interpreter::answers(type)) {
            answer_from_shell(request);
        } else {
            notify_shell_listener(std::move(request));
        }
    } catch (const std::exception& error) {
        problem = error.what();
    }
    if (in_python) {
        m_python.end();
    }
    if (!current(channel).replied && type.ends_with(request_suffix)) {
        reply(sender, header, channel,
              {{"status", "error"},
               {"ename", "RuntimeError"},
               {"evalue", problem},
               {"traceback", json::array()}});
    }
    if (!current(channel).idle) {
        publish_status(header, "idle");
    }
}

void server::answer_from_shell(const xeus::xmessage& request) {
    publish_status(request.header(), "busy");
    auto content = m_python.answer();
    if (os::own_pid() != m_pid) {
        std::_Exit(0); // The child of an os.fork() in a widget's callback.
    }
    if (type_of(request.header()).ends_with(request_suffix)) {
        current(xeus::channel::SHELL).replied = true;
        reply(request.identities(), request.header(), xeus::channel::SHELL, std::move(content));
    }
}

// Moves what waits in the shell socket to the queue. False if nothing did.
bool server::read_ahead() {
    const os::signals_blocked blocked;
    const notes_to_log notes;
    const auto before = m_queue.size();
    const auto keep = [this](xeus::xmessage message) {
        m_queue.push_back({std::move(message), take_received_content()});
    };
    m_inner->abort_queue(keep, 0);
    return m_queue.size() > before;
}

// "Run all" sends its cells one by one, and the first may fail before the last has come.
void server::abort_queued_cells() {
    constexpr std::chrono::milliseconds lull(20);
    constexpr int most_lulls = 25;
    for (int count = 0; count < most_lulls; ++count) {
        std::this_thread::sleep_for(lull);
        if (!read_ahead()) {
            break;
        }
    }
    for (auto& each : m_queue) {
        each.is_behind_error = true;
    }
}

// The running cell may be waiting for one of these, so they overtake the cells in the queue.
void server::pass_comm_messages(const std::function<void(const request&)>& receive,
                                bool only_for_workers) {
    read_ahead();
    while (true) {
        const auto found =
            std::ranges::find_if(m_queue, only_for_workers ? is_for_worker : is_comm_message);
        if (found == m_queue.end()) {
            return;
        }
        const auto next = std::move(*found);
        m_queue.erase(found);
        publish_status(next.message.header(), "busy");
        receive(next);
        if (os::own_pid() != m_pid) {
            std::_Exit(0); // The child of an os.fork() in a widget's callback.
        }
        // A widget sends no further change until it has seen this, but the kernel is still busy.
        publish_status(next.message.header(), "idle");
        publish_status(current(xeus::channel::SHELL).header, "busy");
    }
}

void server::reply(const xeus::xmessage::guid_list& to, const json& request, xeus::channel channel,
                   json content) {
    auto type = type_of(request);
    type.replace(type.size() - request_suffix.size(), request_suffix.size(), "_reply");
    xeus::xmessage message(to, m_out.make_header(type), request, json::object(), std::move(content),
                           {});
    const os::signals_blocked blocked;
    if (channel == xeus::channel::SHELL) {
        m_inner->send_shell(std::move(message));
    } else {
        m_inner->send_control(std::move(message));
    }
}

void server::publish_status(const json& request, const char* state) {
    m_out.send(request, "status", {{"execution_state", state}});
}

void server::send_shell_impl(xeus::xmessage message) {
    auto& now = current(xeus::channel::SHELL);
    if (os::own_pid() != m_pid || std::exchange(now.replied, true)) {
        return;
    }
    const os::signals_blocked blocked;
    if (type_of(message.header()) == "execute_reply") {
        const auto status = message.content().value("status", "");
        // Taken before the reply goes out: a request sent in answer to it is not behind the error.
        if (now.stop_on_error && status == "error") {
            abort_queued_cells();
        }
        // xeus counts requests; the number in tracebacks is IPython's.
        message = {message.identities(),
                   message.header(),
                   message.parent_header(),
                   {{"started", now.started}, {"status", status}},
                   with_count(message.content(), m_python.execution_count() - 1),
                   {}};
    }
    m_inner->send_shell(std::move(message));
}

void server::send_control_impl(xeus::xmessage message) {
    if (!std::exchange(current(xeus::channel::CONTROL).replied, true)) {
        m_inner->send_control(std::move(message));
    }
}

void server::send_stdin_impl(xeus::xmessage /*message*/) {} // Prompts go by the prompter.

void server::publish_impl(xeus::xpub_message message, xeus::channel channel) {
    if (os::own_pid() != m_pid) {
        return; // A fork must not touch the sockets.
    }
    const auto type = type_of(message.header());
    if (type == "status") {
        current(channel).idle = message.content().value("execution_state", "") == "idle";
    }
    if (channel == xeus::channel::CONTROL) {
        m_inner->publish(std::move(message), channel);
    } else if (type == "execute_input") {
        m_out.send(message.parent_header(), type,
                   with_count(message.content(), m_python.execution_count()));
    } else {
        m_relay.drain();
        m_out.send(message.parent_header(), type, message.content());
    }
}

void server::start_impl(xeus::xpub_message message) {
    m_out.connect(*m_iopub, message.header());
    m_blocked.emplace(); // xeus's threads inherit this; the shell runner lifts it for the main one.
    m_inner->start(std::move(message));
    m_out.disconnect();
}

void server::abort_queue_impl(const listener& /*abort*/, long /*polling_interval*/) {}

void server::stop_impl() {
    m_inner->stop();
}

xeus::xcontrol_messenger& server::get_control_messenger_impl() {
    return m_inner->get_control_messenger();
}

void server::update_config_impl(xeus::xkernel_configuration& config) const {
    const auto* given = std::get_if<xeus::xkernel_configuration>(&m_config);
    if (given != nullptr && given->m_transport == "ipc") {
        config = *given; // xeus-zmq asks its sockets, with no room for a path in the answer.
    } else {
        m_inner->update_config(config);
    }
}

} // namespace xspawn::kernel
