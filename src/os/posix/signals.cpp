#include "os/signals.hpp"

#include <pthread.h>
#include <unistd.h>

#include <map>

namespace xspawn::os {

static_assert(sighup == SIGHUP && sigkill == SIGKILL && sigpipe == SIGPIPE && sigalrm == SIGALRM);
const int sigbus = SIGBUS;
const int sigstop = SIGSTOP;
const int sigusr1 = SIGUSR1;
const int sigusr2 = SIGUSR2;

std::string signal_name(int signal) {
    static const std::map<int, std::string> names = {
        {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},
        {SIGTRAP, "SIGTRAP"}, {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},
        {SIGKILL, "SIGKILL"}, {SIGUSR1, "SIGUSR1"}, {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"},
        {SIGPIPE, "SIGPIPE"}, {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"}, {SIGXCPU, "SIGXCPU"},
        {SIGXFSZ, "SIGXFSZ"}, {SIGSYS, "SIGSYS"}};
    const auto found = names.find(signal);
    return found != names.end() ? found->second : "signal " + std::to_string(signal);
}

void signal_process(int pid, int signal) {
    if (pid > 1) {
        ::kill(pid, signal);
    }
}

void signal_group(int pid, int signal) {
    if (pid > 1) {
        ::kill(::getpgid(pid) == pid ? -pid : pid, signal);
    }
}

void accept_interrupts() {
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, SIGINT);
    ::pthread_sigmask(SIG_UNBLOCK, &one, nullptr);
}

void ignore_signal(int signal) {
    std::signal(signal, SIG_IGN);
}

signals_blocked::signals_blocked() {
    static_assert(sizeof(sigset_t) <= sizeof m_before);
    sigset_t all;
    sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, reinterpret_cast<sigset_t*>(&m_before));
}

signals_blocked::~signals_blocked() {
    ::pthread_sigmask(SIG_SETMASK, reinterpret_cast<sigset_t*>(&m_before), nullptr);
}

} // namespace xspawn::os
