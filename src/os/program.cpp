#include "os/program.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <sstream>
#include <thread>

namespace xspawn::os {
namespace {

std::atomic<int> latest_signal = 0; // NOLINT: a handler can reach nothing else.

void fork_and_leave() {
    if (checked(::fork(), "cannot fork") > 0) {
        ::_exit(0);
    }
}

} // namespace

void leave_session() {
    fork_and_leave();
    ::setsid();
}

void catch_signals(std::initializer_list<int> signals) {
    struct sigaction action{};
    action.sa_handler = [](int signal) { latest_signal = signal; };
    sigset_t caught;
    sigemptyset(&caught);
    for (const int signal : signals) {
        struct sigaction before{};
        ::sigaction(signal, nullptr, &before);
        if (signal != SIGHUP || before.sa_handler != SIG_IGN) { // As under nohup.
            ::sigaction(signal, &action, nullptr);
            sigaddset(&caught, signal);
        }
    }
    ::pthread_sigmask(SIG_UNBLOCK, &caught, nullptr);
}

int take_signal() {
    return latest_signal.exchange(0);
}

std::string find_program(const std::string& name, const environment& variables) {
    const auto is_program = [](const std::filesystem::path& path) {
        std::error_code ignored;
        return ::access(path.c_str(), X_OK) == 0 && !std::filesystem::is_directory(path, ignored);
    };
    if (name.find('/') != name.npos) {
        return is_program(name) ? name : "";
    }
    const auto path = variables.find("PATH");
    std::istringstream folders(path != variables.end() ? path->second : "/usr/bin:/bin");
    for (std::string folder; std::getline(folders, folder, ':');) {
        if (const auto candidate = std::filesystem::path(folder) / name; is_program(candidate)) {
            return std::filesystem::absolute(candidate);
        }
    }
    return {};
}

std::pair<int, std::string> run_briefly(std::vector<std::string> arguments,
                                        std::chrono::milliseconds limit, environment variables) {
    variables.merge(own_environment());
    using namespace std::chrono_literals;
    const auto null = open_null();
    auto pipe = make_pipe();
    child running({std::move(arguments),
                   std::move(variables),
                   {null.get(), pipe.write.get(), pipe.write.get()}});
    pipe.write.close();
    std::string text;
    for (const auto end = std::chrono::steady_clock::now() + limit;
         !running.exit_code() && std::chrono::steady_clock::now() < end;) {
        wait_readable(pipe.read.get(), 20ms);
        if (!read_available(pipe.read.get(), text)) {
            std::this_thread::sleep_for(1ms);
        }
    }
    read_available(pipe.read.get(), text);
    return {running.exit_code().value_or(-SIGKILL), text};
}

child::~child() {
    if (!exit_code()) {
        signal(SIGKILL);
        kill_and_reap(m_pid);
    }
}

std::optional<int> child::exit_code() {
    int status = 0;
    if (const int found = m_exit_code ? 0 : ::waitpid(m_pid, &status, WNOHANG); found != 0) {
        // If somebody else has reaped it, its code is lost.
        m_exit_code = WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
    }
    return m_exit_code;
}

void child::signal(int signal) {
    if (!exit_code()) {
        signal_group(m_pid, signal);
    }
}

} // namespace xspawn::os
