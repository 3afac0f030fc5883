#include "os/program.hpp"

#include "os/clock.hpp"

#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <sstream>

namespace xspawn::os {
namespace {

std::atomic<int> latest_signal = 0; // NOLINT: a handler can reach nothing else.

void fork_and_leave() {
    if (checked(::fork(), "cannot fork") > 0) {
        ::_exit(0);
    }
}

} // namespace

std::vector<std::string> own_arguments(int count, char** given) {
    return {given, given + count};
}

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

void set_variable(const std::string& name, const std::string& value) {
    ::setenv(name.c_str(), value.c_str(), 1);
}

std::tm local_parts(std::time_t time) {
    std::tm parts{};
    ::localtime_r(&time, &parts);
    return parts;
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

} // namespace xspawn::os
