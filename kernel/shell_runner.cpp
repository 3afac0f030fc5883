#include "shell_runner.hpp"

#include "interpreter.hpp"
#include "os/process.hpp"
#include "streams.hpp"

namespace xspawn::kernel {
namespace {

template <class Call>
auto undisturbed(Call call) {
    const os::signals_blocked blocked;
    const notes_to_log notes;
    return call();
}

} // namespace

shell_runner::shell_runner(interpreter& python, std::function<void(int)> on_start)
    : m_python(python), m_on_start(std::move(on_start)) {}

void shell_runner::run_impl() {
    const std::array fds{get_shell_fd(), get_shell_controller_fd()};
    const int pid = os::own_pid();
    m_on_start(get_shell_fd());
    while (!m_python.is_leaving()) {
        // The descriptors tell only of what comes after a poll that found nothing.
        const auto channel = undisturbed([&] { return poll_channels(0); });
        if (!channel) {
            m_python.idle(fds);
            if (os::own_pid() != pid) {
                std::_Exit(0); // The child of an os.fork() in a background task.
            }
        } else if (auto request = undisturbed([&] { return read_shell(channel); })) {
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
    // ZeroMQ's threads are still sending the reply to the cell that called exit().
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
}

} // namespace xspawn::kernel
