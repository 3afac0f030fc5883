// The main thread's loop. Unlike xeus's own, it survives signals.
#pragma once

#include <xeus-zmq/xshell_runner.hpp>

#include <functional>

namespace xspawn::kernel {

class shell_runner final : public xeus::xshell_runner {
public:
    // `on_start` runs once xeus has started its threads; `on_signal` after one woke the idle loop.
    shell_runner(std::function<void()> on_start, std::function<void()> on_signal);

private:
    void run_impl() override;
    optional_channel wait();

    std::function<void()> m_on_start;
    std::function<void()> m_on_signal;
};

} // namespace xspawn::kernel
