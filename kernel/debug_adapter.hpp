// A connection to debugpy's adapter, in the Debug Adapter Protocol. One thread asks. A thread of
// the connection's own reads, and matches responses to requests by their numbers.
#pragma once

#include "base/messages.hpp"

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

namespace xspawn::kernel {

// The responses to a front end's request.
json debug_success(const json& request, json body = json::object());
json debug_failure(const json& request, const std::string& why);

class debug_adapter {
public:
    // `on_event` runs in the reading thread.
    debug_adapter(os::descriptor socket, std::function<void(const json&)> on_event);
    debug_adapter(const debug_adapter&) = delete;
    debug_adapter& operator=(const debug_adapter&) = delete;
    ~debug_adapter();

    // Waits for the response. If the adapter has gone, that is a failure.
    json ask(const json& request);
    // The adapter answers `attach` only after `configurationDone`, which a Jupyter front end sends
    // only after that answer. So this sends both.
    json attach(const json& request);

private:
    int send(json request);
    json await_response(int number, const json& request);
    void read_messages();
    void take(json message);

    os::descriptor m_socket;
    std::function<void(const json&)> m_on_event;
    int m_last_number = 0;
    std::mutex m_mutex;
    std::condition_variable m_news;
    std::map<int, json> m_responses; // By the number of their request.
    bool m_is_initialized = false;
    bool m_is_closed = false;
    std::jthread m_reader;
};

} // namespace xspawn::kernel
