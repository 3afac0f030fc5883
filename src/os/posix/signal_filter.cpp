#include "os/signal_filter.hpp"

#include "os/descriptor.hpp"
#include "os/signals.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

namespace xspawn::os {
namespace {

interrupt_test test = nullptr; // NOLINT: a handler can reach nothing else.
void (*behind)(int) = nullptr; // NOLINT

void on_interrupt(int signal, siginfo_t* info, void* /*context*/) {
    const int before = errno;
    // On Linux this is SI_USER. macOS defines that as another number, but kill() does not use it.
    constexpr int code_of_kill = 0;
    const bool is_sent = info->si_code == code_of_kill && info->si_pid != ::getpid();
    const bool passes = test(is_sent ? info->si_pid : 0);
    errno = before;
    if (passes && behind != nullptr) {
        behind(signal);
    }
}

void install(struct sigaction action, interrupt_test with) {
    test = with;
    behind = action.sa_handler;
    action.sa_flags |= SA_SIGINFO;
    action.sa_sigaction = on_interrupt;
    ::sigaction(SIGINT, &action, nullptr);
}

} // namespace

void filter_interrupts(interrupt_test passes) {
    struct sigaction now{};
    ::sigaction(SIGINT, nullptr, &now);
    if ((now.sa_flags & SA_SIGINFO) == 0 && now.sa_handler != SIG_IGN &&
        now.sa_handler != SIG_DFL) {
        install(now, passes);
    }
}

void catch_interrupts(interrupt_test tell) {
    struct sigaction action{};
    action.sa_flags = SA_RESTART;
    install(action, tell);
    accept_interrupts();
}

void read_in_handler(const std::string& path, std::span<std::byte> into) {
    const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    [[maybe_unused]] const auto count = ::read(file.get(), into.data(), into.size());
}

void write_in_handler(const std::string& path, std::span<const std::byte> data) {
    const descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    [[maybe_unused]] const auto count = ::write(file.get(), data.data(), data.size());
}

std::string_view read_once(int fd, std::span<char> into) {
    const auto count = ::read(fd, into.data(), into.size());
    return {into.data(), count > 0 ? static_cast<std::size_t>(count) : 0};
}

void write_once(int fd, std::string_view data) {
    [[maybe_unused]] const auto count = ::write(fd, data.data(), data.size());
}

} // namespace xspawn::os
