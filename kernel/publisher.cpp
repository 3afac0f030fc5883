#include "publisher.hpp"

#include "os/process.hpp"

#include <xeus/xbase64.hpp>

namespace xspawn::kernel {
namespace {

std::string text_of(const json& value) {
    return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

// Removes a field, and returns it as JSON text. A worker sends the exact text of some fields beside
// their parsed form; see xspawn/_base/json_text.py.
std::string take_field(json& content, const std::string& name) {
    const auto exact = content.find("exact_" + name);
    auto text = exact != content.end() ? exact->get<std::string>() : text_of(content[name]);
    content.erase("exact_" + name);
    content.erase(name);
    return text;
}

std::string exact_text_of(json content) {
    std::string fields;
    for (const std::string name : {"data", "metadata"}) {
        if (content.contains("exact_" + name)) {
            fields += '"' + name + "\":" + take_field(content, name) + ',';
        }
    }
    if (content.empty() && !fields.empty()) {
        fields.pop_back();
    }
    return text_of(content).insert(1, fields);
}

} // namespace

void publisher::connect(iopub_socket& socket, const json& first_header) {
    const std::scoped_lock lock(m_mutex);
    m_socket = &socket;
    m_user = first_header.value("username", "");
    m_session = first_header.value("session", "");
}

void publisher::disconnect() {
    const std::scoped_lock lock(m_mutex);
    m_socket = nullptr;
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

void publisher::send(const std::string& type, const message_parts& parts) {
    const os::signals_blocked blocked; // ZeroMQ would give up in the middle of the message.
    const std::scoped_lock lock(m_mutex);
    if (m_socket != nullptr) {
        m_socket->send(type, text_of(make_header(type)), parts);
    }
}

void publisher::send(const json& parent, const std::string& type, const json& content) {
    send(type, {.parent = text_of(parent), .content = text_of(content)});
}

void publisher::publish(relay::cell_id cell, const std::string& type, json content) {
    message_parts parts{.parent = parent_of(cell)};
    if (type.starts_with("comm_")) {
        // xspawn/_workers/comms.py has put the other parts of the message in its content.
        parts.metadata = take_field(content, "metadata");
        for (const auto& text : content["buffers"]) {
            const auto bytes = xeus::base64decode(text);
            parts.buffers.emplace_back(bytes.begin(), bytes.end());
        }
        content.erase("buffers");
    }
    parts.content = exact_text_of(std::move(content));
    send(type, parts);
}

void publisher::continue_cell(relay::cell_id earlier, relay::cell_id later) {
    const std::scoped_lock lock(m_mutex);
    if (const auto next = m_parents.upper_bound(earlier); next != m_parents.begin()) {
        m_parents[later] = std::prev(next)->second;
    }
}

} // namespace xspawn::kernel
