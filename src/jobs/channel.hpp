// Carries the messages between a job's supervisor and its agents, on any hosts.
//
// They are CBOR over ZeroMQ's CURVE. An agent trusts only the holder of the supervisor's key, and
// the supervisor drops what lacks the job's token. Both stand in contact.json, which only the user
// can read. No socket is shared between threads.
#pragma once

#include "jobs/contact.hpp"
#include "relay/sink.hpp"

#include <zmq.hpp>

#include <deque>
#include <optional>

namespace xspawn::jobs {

class supervisor_end {
public:
    struct envelope {
        std::string route;
        json fields;
    };

    explicit supervisor_end(const std::string& address);

    const contact& reached_at() const { return m_contact; }
    std::optional<envelope> receive(std::chrono::milliseconds timeout);
    // False if that agent is not connected.
    bool send(const std::string& route, const json& fields);

private:
    zmq::context_t m_context;
    zmq::socket_t m_socket;
    contact m_contact;
};

class agent_end {
public:
    explicit agent_end(const contact& supervisor);

    // Adds the token, this agent's name and the message's number, and never blocks.
    void send(json fields);
    // Whether all that was sent has been handed to ZeroMQ.
    bool flush();
    // Waits for a message, or for `also` to become readable.
    std::optional<json> receive(std::chrono::milliseconds timeout, int also);

private:
    zmq::context_t m_context;
    zmq::socket_t m_socket;
    std::string m_token;
    std::string m_name;
    std::int64_t m_count = 0;
    std::deque<std::string> m_outbox;
};

} // namespace xspawn::jobs
