#include "publisher.hpp"

#include "os/process.hpp"

#include <xeus/xbase64.hpp>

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

void publisher::set_parent(relay::cell_id cell, std::string header, bool is_batch) {
    const std::scoped_lock lock(m_mutex);
    auto& own = m_parents[cell];
    (is_batch ? m_batch_parent : own) = std::move(header);
}

void publisher::forget_cells(relay::cell_id first, const std::set<relay::cell_id>& in_use) {
    const std::scoped_lock lock(m_mutex);
    std::erase_if(m_parents, [&](const auto& entry) {
        return entry.first < first && !in_use.contains(entry.first);
    });
}

std::string publisher::parent_of(relay::cell_id cell) {
    const std::scoped_lock lock(m_mutex);
    // A thread may write between a cell's start and set_parent.
    const auto later = m_parents.upper_bound(cell);
    const auto own = later == m_parents.begin() ? "{}" : std::prev(later)->second;
    return own.empty() ? m_batch_parent : own;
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
    const auto parent = json::parse(parent_of(cell));
    if (!type.starts_with("comm_")) {
        send(parent, type, std::move(content));
        return;
    }
    // xspawn/_workers/comms.py has put the other parts of the message in its content.
    const auto metadata = content["metadata"];
    xeus::buffer_sequence buffers;
    for (const auto& text : content["buffers"]) {
        const auto bytes = xeus::base64decode(text);
        buffers.emplace_back(bytes.begin(), bytes.end());
    }
    content.erase("metadata");
    content.erase("buffers");
    send({type, make_header(type), parent, metadata, std::move(content), std::move(buffers)});
}

void publisher::continue_cell(relay::cell_id earlier, relay::cell_id later) {
    const std::scoped_lock lock(m_mutex);
    if (const auto next = m_parents.upper_bound(earlier); next != m_parents.begin()) {
        m_parents[later] = std::prev(next)->second;
    }
}

} // namespace xspawn::kernel
