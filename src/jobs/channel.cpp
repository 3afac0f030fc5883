#include "jobs/channel.hpp"

#include "base/digest.hpp"
#include "os/process.hpp"

#include <zmq_addon.hpp>

#include <array>

namespace xspawn::jobs {
namespace {

constexpr int queue_length = 64;
constexpr std::int64_t largest_message = std::int64_t{1} << 30U;

// The public key and the secret one.
std::pair<std::string, std::string> make_keys() {
    std::array<char, 41> known{};
    std::array<char, 41> secret{};
    if (zmq_curve_keypair(known.data(), secret.data()) != 0) {
        throw std::runtime_error("this build of ZeroMQ has no CURVE security, which jobs need");
    }
    return {known.data(), secret.data()};
}

void limit(zmq::socket_t& socket, int linger) {
    socket.set(zmq::sockopt::sndhwm, queue_length);
    socket.set(zmq::sockopt::rcvhwm, queue_length);
    socket.set(zmq::sockopt::maxmsgsize, largest_message);
    socket.set(zmq::sockopt::linger, linger);
}

std::string encode(const json& fields) {
    std::string bytes;
    json::to_cbor(fields, bytes);
    return bytes;
}

// The parts of the next message. A signal ends the wait early.
std::vector<zmq::message_t> next_parts(zmq::socket_t& socket, std::chrono::milliseconds timeout,
                                       int also) {
    std::array<zmq_pollitem_t, 2> items{
        {{socket.handle(), 0, ZMQ_POLLIN, 0}, {nullptr, also, ZMQ_POLLIN, 0}}};
    std::vector<zmq::message_t> parts;
    if (zmq_poll(items.data(), also < 0 ? 1 : 2, timeout.count()) > 0 && items[0].revents != 0) {
        const os::signals_blocked blocked;
        std::ignore =
            zmq::recv_multipart(socket, std::back_inserter(parts), zmq::recv_flags::dontwait);
    }
    return parts;
}

bool is_same_secret(const std::string& a, const std::string& b) {
    return digest(a) == digest(b) && a == b; // Timing tells nothing of `b`.
}

} // namespace

supervisor_end::supervisor_end(const std::string& address)
    : m_socket(m_context, zmq::socket_type::router) {
    const auto [known, secret] = make_keys();
    limit(m_socket, 1000);
    m_socket.set(zmq::sockopt::router_mandatory, true);
    m_socket.set(zmq::sockopt::curve_server, true);
    m_socket.set(zmq::sockopt::curve_secretkey, secret);
    try {
        m_socket.bind("tcp://" + address + ":*");
    } catch (const zmq::error_t& error) {
        throw std::runtime_error("cannot listen on " + address + ": " + error.what());
    }
    const auto endpoint = m_socket.get(zmq::sockopt::last_endpoint);
    m_contact = {address, std::stoi(endpoint.substr(endpoint.rfind(':') + 1)), known, random_id()};
}

std::optional<supervisor_end::envelope> supervisor_end::receive(std::chrono::milliseconds timeout) {
    const auto parts = next_parts(m_socket, timeout, -1);
    // Nothing of a stranger's is parsed.
    if (parts.size() != 3 || !is_same_secret(parts[1].to_string(), m_contact.token)) {
        return std::nullopt;
    }
    return envelope{parts[0].to_string(), json::from_cbor(parts[2].to_string_view())};
}

bool supervisor_end::send(const std::string& route, const json& fields) {
    const os::signals_blocked blocked;
    try {
        const auto bytes = encode(fields);
        std::ignore =
            zmq::send_multipart(m_socket, std::array{zmq::buffer(route), zmq::buffer(bytes)},
                                zmq::send_flags::dontwait);
        return true;
    } catch (const zmq::error_t&) {
        return false;
    }
}

agent_end::agent_end(const contact& supervisor)
    : m_socket(m_context, zmq::socket_type::dealer), m_token(supervisor.token),
      m_name(random_id()) {
    const auto [known, secret] = make_keys();
    limit(m_socket, 500);
    m_socket.set(zmq::sockopt::curve_serverkey, supervisor.key);
    m_socket.set(zmq::sockopt::curve_publickey, known);
    m_socket.set(zmq::sockopt::curve_secretkey, secret);
    m_socket.connect("tcp://" + supervisor.address + ":" + std::to_string(supervisor.port));
}

void agent_end::send(json fields) {
    fields["agent"] = m_name;
    fields["number"] = m_count++;
    m_outbox.push_back(encode(fields));
    flush();
}

bool agent_end::flush() {
    const os::signals_blocked blocked;
    while (!m_outbox.empty() &&
           zmq::send_multipart(m_socket,
                               std::array{zmq::buffer(m_token), zmq::buffer(m_outbox.front())},
                               zmq::send_flags::dontwait)) {
        m_outbox.pop_front();
    }
    return m_outbox.empty();
}

std::optional<json> agent_end::receive(std::chrono::milliseconds timeout, int also) {
    const auto parts = next_parts(m_socket, timeout, also);
    if (parts.size() != 1) {
        return std::nullopt;
    }
    return std::make_optional(json::from_cbor(parts[0].to_string_view()));
}

} // namespace xspawn::jobs
