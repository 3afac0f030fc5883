// Text for requests that the output pipes do not belong to, such as an earlier cell whose thread
// still prints. It is gathered into few messages, as the relay does with the pipes'. Thread-safe.
#pragma once

#include "publisher.hpp"

#include <condition_variable>
#include <thread>

namespace xspawn::kernel {

class side_output {
public:
    explicit side_output(publisher& out);

    // `parent` is the request's header, as JSON text.
    void write(const std::string& parent, const std::string& stream, const std::string& text);
    void flush();

private:
    struct piece {
        std::string stream;
        std::string text;
    };

    void run(const std::stop_token& stop);

    publisher& m_out;
    std::mutex m_mutex;
    std::condition_variable_any m_news;
    std::map<std::string, std::vector<piece>> m_waiting;
    std::jthread m_thread;
};

} // namespace xspawn::kernel
