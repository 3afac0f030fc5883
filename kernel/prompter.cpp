#include "prompter.hpp"

#include "os/process.hpp"
#include "receiving.hpp"

#include <zmq.hpp>

namespace xspawn::kernel {
namespace {

std::string text_at(const nl::json& object, const char* key) {
    return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

} // namespace

void prompter::connect(xeus::xserver& server) {
    m_server = &server;
    server.register_stdin_listener([this](const xeus::xmessage& reply) {
        // Not every front end says which prompt it answers.
        const auto& parent = reply.parent_header();
        const bool says = text_at(parent, "msg_type") == "input_request";
        m_answers[says ? text_at(parent, "msg_id") : m_latest] = text_at(reply.content(), "value");
    });
}

// Sends a request, and takes one reply if one is waiting. xeus-zmq 4.0 reads the stdin socket only
// after it has sent on it, and would then wait for good.
bool prompter::exchange(xeus::xmessage request) {
    const os::signals_blocked blocked;
    const without_waiting impatient;
    try {
        m_server->send_stdin(std::move(request));
    } catch (const zmq::error_t& error) {
        if (error.num() != ENOMSG) {
            throw;
        }
        return false;
    }
    return true;
}

void prompter::collect() {
    const auto none = nl::json::object();
    // The socket drops what is addressed to no peer of its own.
    while (exchange({{"xspawn.nobody"}, none, none, none, none, {}})) {
    }
}

void prompter::ask(xeus::xmessage request) {
    collect(); // Late answers to the prompts before.
    m_latest = text_at(request.header(), "msg_id");
    exchange(std::move(request));
}

std::optional<std::string> prompter::answer(const std::string& id) {
    collect();
    auto found = m_answers.extract(id);
    return found ? std::optional(std::move(found.mapped())) : std::nullopt;
}

} // namespace xspawn::kernel
