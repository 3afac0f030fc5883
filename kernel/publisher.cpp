#include "publisher.hpp"

#include "os/process.hpp"

namespace xspawn::kernel {

void publisher::connect(xeus::xserver& server, const json& first_header) {
    const std::scoped_lock lock(m_mutex);
    m_server = &server;
    m_user = first_header.value("username", "");
    m_session = first_header.value("session", "");
}

void publisher::disconnect() {
    const std::scoped_lock lock(m_mutex);
    m_server = nullptr;
}

void publisher::set_parent(relay::cell_id cell, std::string header) {
    const std::scoped_lock lock(m_mutex);
    m_parents[cell] = std::move(header);
}

std::string publisher::parent_of(relay::cell_id cell) {
    const std::scoped_lock lock(m_mutex);
    // A thread may write between a cell's start and set_parent.
    const auto later = m_parents.upper_bound(cell);
    return later == m_parents.begin() ? "{}" : std::prev(later)->second;
}

json publisher::make_header(const std::string& type) const {
    return xeus::make_header(type, m_user, m_session);
}

void publisher::send(xeus::xpub_message message) {
    const os::signals_blocked blocked; // ZeroMQ would give up in the middle of the message.
    const std::scoped_lock lock(m_mutex);
    if (m_server != nullptr) {
        m_server->publish(std::move(message), xeus::channel::SHELL);
    }
}

void publisher::send(const json& parent, const std::string& type, json content) {
    send({type, make_header(type), parent, json::object(), std::move(content), {}});
}

void publisher::publish(relay::cell_id cell, const std::string& type, json content) {
    send(json::parse(parent_of(cell)), type, std::move(content));
}

void publisher::continue_cell(relay::cell_id earlier, relay::cell_id later) {
    set_parent(later, parent_of(earlier));
}

} // namespace xspawn::kernel
