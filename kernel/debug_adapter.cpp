#include "debug_adapter.hpp"

#include <fmt/format.h>

namespace xspawn::kernel {
namespace {

constexpr std::string_view length_field = "Content-Length: ";
constexpr std::string_view header_end = "\r\n\r\n";

json response_to(const json& request, bool success) {
    return {{"type", "response"},
            {"seq", request.value("seq", 0)},
            {"request_seq", request.value("seq", 0)},
            {"command", request.value("command", "")},
            {"success", success}};
}

// Removes the first message from what has been received, if all of it is there.
std::optional<std::string> take_message(std::string& received) {
    const auto end = received.find(header_end);
    if (end == std::string::npos) {
        return std::nullopt;
    }
    const auto field = received.find(length_field);
    const auto size = std::stoul(received.substr(field + length_field.size(), end - field));
    const auto start = end + header_end.size();
    if (received.size() < start + size) {
        return std::nullopt;
    }
    auto message = received.substr(start, size);
    received.erase(0, start + size);
    return message;
}

// A Python string may hold a lone surrogate, which the JSON parser refuses.
json parse_leniently(std::string text) {
    if (auto message = json::parse(text, nullptr, false); !message.is_discarded()) {
        return message;
    }
    constexpr std::string_view replacement = "\\ufffd";
    for (auto at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
        if (text.compare(at, 3, "\\ud") == 0 && text.at(at + 3) >= '8') {
            text.replace(at, replacement.size(), replacement);
        }
    }
    return json::parse(text);
}

} // namespace

json debug_success(const json& request, json body) {
    auto response = response_to(request, true);
    response["body"] = std::move(body);
    return response;
}

json debug_failure(const json& request, const std::string& why) {
    auto response = response_to(request, false);
    response["message"] = why;
    return response;
}

debug_adapter::debug_adapter(os::descriptor socket, std::function<void(const json&)> on_event)
    : m_socket(std::move(socket)), m_on_event(std::move(on_event)),
      m_reader([this] { read_messages(); }) {}

debug_adapter::~debug_adapter() {
    os::shut_down(m_socket.get()); // This ends the reading thread.
}

json debug_adapter::ask(const json& request) {
    return await_response(send(request), request);
}

json debug_adapter::attach(const json& request) {
    const int number = send(request);
    std::unique_lock lock(m_mutex);
    m_news.wait(lock,
                [&] { return m_is_initialized || m_is_closed || m_responses.contains(number); });
    const bool awaits_configuration = std::exchange(m_is_initialized, false);
    lock.unlock();
    if (awaits_configuration) {
        ask({{"type", "request"}, {"command", "configurationDone"}});
    }
    return await_response(number, request);
}

int debug_adapter::send(json request) {
    request["seq"] = ++m_last_number;
    const auto text = request.dump();
    try {
        os::write_all(m_socket.get(),
                      fmt::format("{}{}{}{}", length_field, text.size(), header_end, text));
    } catch (const std::system_error&) {
        os::shut_down(m_socket.get()); // The reading thread then tells whoever waits.
    }
    return m_last_number;
}

json debug_adapter::await_response(int number, const json& request) {
    std::unique_lock lock(m_mutex);
    m_news.wait(lock, [&] { return m_is_closed || m_responses.contains(number); });
    auto found = m_responses.extract(number);
    if (!found) {
        return debug_failure(request, "debugpy has ended");
    }
    found.mapped()["request_seq"] = request.value("seq", 0);
    return std::move(found.mapped());
}

void debug_adapter::read_messages() {
    try {
        std::string received;
        while (os::read_available(m_socket.get(), received)) {
            while (auto text = take_message(received)) {
                take(parse_leniently(std::move(*text)));
            }
            os::wait_readable(m_socket.get(), os::forever);
        }
    } catch (const std::exception&) {
        os::shut_down(m_socket.get()); // Nothing after a broken message can be trusted.
    }
    const std::scoped_lock lock(m_mutex);
    m_is_closed = true;
    m_news.notify_all();
}

void debug_adapter::take(json message) {
    const auto type = message.value("type", "");
    if (type == "event") {
        m_on_event(message);
    }
    const std::scoped_lock lock(m_mutex);
    if (type == "response") {
        const int number = message.at("request_seq");
        m_responses[number] = std::move(message);
    } else if (message.value("event", "") == "initialized") {
        m_is_initialized = true;
    }
    m_news.notify_all();
}

} // namespace xspawn::kernel
