#include "cli/kernel_client.hpp"

#include "os/program.hpp"

#include <thread>

namespace xspawn::cli {
namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

} // namespace

kernel_client::kernel_client(const installation& own, listener on_message)
    : m_link(kernel_link::start(own)), m_on_message(std::move(on_message)) {
    // What is published before the subscription has arrived is lost.
    for (int number = 0; m_idle_after.empty(); ++number) {
        const auto id = "ready " + std::to_string(number);
        m_link->send(id, "kernel_info_request", json::object());
        while (m_replied_to != id) {
            hear();
        }
        hear();
    }
}

kernel_client::~kernel_client() {
    try {
        m_link->send("end", "shutdown_request", {{"restart", false}});
    } catch (const std::exception&) {
        return;
    }
    // Its exit handlers may be saving somebody's work.
    for (const auto end = clock::now() + (m_signal != 0 ? 5s : 60s);
         !m_link->ending() && clock::now() < end && os::take_signal() == 0;) {
        std::this_thread::sleep_for(5ms);
    }
}

void kernel_client::set_deadline(double seconds) {
    m_deadline = steady_time() + seconds;
    m_signal = m_signal == os::sigalrm ? 0 : m_signal;
}

void kernel_client::hear() {
    if (const int signal =
            m_signal == 0 && steady_time() > m_deadline ? os::sigalrm : os::take_signal()) {
        if (std::exchange(m_signal, signal) != 0) {
            throw std::runtime_error("interrupted again; the kernel is ended");
        }
        m_link->interrupt();
    }
    auto heard = m_link->receive();
    if (!heard) {
        if (const auto how = m_link->ending()) {
            throw std::runtime_error("the kernel " + *how);
        }
    } else if (!heard->is_output) {
        m_replied_to = heard->request;
        m_reply = std::move(heard->content);
    } else if (heard->type == "status" && heard->content["execution_state"] == "idle") {
        m_idle_after = heard->request;
    } else if (heard->content.is_object()) {
        m_on_message(heard->request, heard->type, std::move(heard->content));
    }
}

json kernel_client::execute(const std::string& id, const std::string& code, bool silent) {
    m_link->send(id, "execute_request",
                 {{"code", code},
                  {"silent", silent},
                  {"store_history", !silent},
                  {"allow_stdin", false},
                  {"stop_on_error", false},
                  {"user_expressions", json::object()}});
    while (m_replied_to != id || m_idle_after != id) {
        if (constexpr double patience = 10; steady_time() > m_deadline + patience) {
            return {{"status", "aborted"}};
        }
        hear();
    }
    return m_reply;
}

} // namespace xspawn::cli
