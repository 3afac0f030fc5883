// The main thread's loop. Unlike xeus's own, it survives signals and leaves its waiting to Python.
#pragma once

#include <xeus-zmq/xshell_runner.hpp>

#include <functional>

namespace xspawn::kernel {

class interpreter;

class shell_runner final : public xeus::xshell_runner {
public:
    // `on_start` runs once xeus has started its threads, and gets the shell socket's descriptor.
    shell_runner(interpreter& python, std::function<void(int)> on_start);

private:
    void run_impl() override;

    interpreter& m_python;
    std::function<void(int)> m_on_start;
};

} // namespace xspawn::kernel
