#include "shell_runner.hpp"

#include "os/process.hpp"

#include <zmq.hpp>

namespace xspawn::kernel {
namespace {

template <class Call>
auto undisturbed(Call call) {
    const os::signals_blocked blocked;
    return call();
}

} // namespace

shell_runner::shell_runner(std::function<void()> on_start, std::function<void()> on_signal)
    : m_on_start(std::move(on_start)), m_on_signal(std::move(on_signal)) {}

shell_runner::optional_channel shell_runner::wait() {
    try {
        return poll_channels();
    } catch (const zmq::error_t& error) {
        if (error.num() != EINTR) {
            throw;
        }
    }
    m_on_signal();
    return std::nullopt;
}

void shell_runner::run_impl() {
    m_on_start();
    while (true) {
        const auto channel = wait();
        if (auto request = undisturbed([&] { return read_shell(channel); })) {
            notify_shell_listener(std::move(*request));
        } else if (auto order = undisturbed([&] { return read_controller(channel); })) {
            const bool stop = *order == "stop";
            auto reply = stop ? *order : notify_internal_listener(*order);
            undisturbed([&] { send_controller(std::move(reply)); });
            if (stop) {
                return;
            }
        }
    }
}

} // namespace xspawn::kernel
