// For xspawn's own programs, as opposed to the library inside somebody's interpreter.
#pragma once

#include "os/process.hpp"

#include <initializer_list>

namespace xspawn::os {

std::vector<std::string> own_arguments(int count, char** given);
// Carries on in a child that has no parent and leads a session with no terminal. Only with jobs.
void leave_session();
// From now on these signals are only noted, and end a wait early.
void catch_signals(std::initializer_list<int> signals);
// The latest since the last call, or 0.
int take_signal();
void set_variable(const std::string& name, const std::string& value);
// The path of a program, as a shell would find it with these variables; or nothing.
std::string find_program(const std::string& name, const environment& variables);
// Runs a program to its end, and returns its exit code and what it wrote. One that takes longer
// than `limit` is killed. `variables` come on top of this process's.
std::pair<int, std::string> run_briefly(std::vector<std::string> arguments,
                                        std::chrono::milliseconds limit,
                                        environment variables = {});

// A child that is killed, with its group, if it is still there when this goes.
class child {
public:
    explicit child(const command& what) : m_pid(spawn(what)) {}
    child(const child&) = delete;
    child& operator=(const child&) = delete;
    ~child();

    int pid() const { return m_pid; }
    // Minus the signal, for one. Nothing while it runs.
    std::optional<int> exit_code();
    void signal(int signal);

private:
    int m_pid;
    std::optional<int> m_exit_code;
};

} // namespace xspawn::os
