#include "os/signals.hpp"

#include "os/process.hpp"
#include "os/program.hpp"
#include "os/signal_filter.hpp"
#include "os/windows/handles.hpp"

#include <atomic>
#include <mutex>
#include <thread>

namespace xspawn::os {
namespace {

std::atomic<DWORD> main_thread = 0;
std::atomic<int> latest_signal = 0;

HANDLE main_threads_event() {
    static auto* event = ::CreateEventW(nullptr, FALSE, FALSE, nullptr);
    return event;
}

} // namespace

// Numbers that nothing here has.
const int sigbus = 7;
const int sigstop = 19;
const int sigusr1 = 10;
const int sigusr2 = 12;

int stack_signal() {
    return 0;
}

int prompt_signal() {
    return SIGBREAK;
}

std::string signal_name(int signal) {
    static const std::map<int, std::string> names = {
        {SIGINT, "SIGINT"},   {SIGILL, "SIGILL"},   {SIGFPE, "SIGFPE"},  {sigkill, "SIGKILL"},
        {SIGSEGV, "SIGSEGV"}, {SIGTERM, "SIGTERM"}, {SIGABRT, "SIGABRT"}};
    return names.contains(signal) ? names.at(signal) : "signal " + std::to_string(signal);
}

std::wstring interrupt_name(int pid) {
    return L"Local\\xspawn-interrupt-" + std::to_wstring(pid);
}

void signal_process(int pid, int signal) {
    if (signal == SIGINT) {
        ::SetEvent(
            handle(::OpenEventW(EVENT_MODIFY_STATE, FALSE, interrupt_name(pid).c_str())).get());
    } else if (signal == SIGTERM || signal == sigkill) {
        const handle process(::OpenProcess(PROCESS_TERMINATE, FALSE, static_cast<DWORD>(pid)));
        ::TerminateProcess(process.get(), terminated);
    }
}

void note_main_thread() {
    main_thread = ::GetCurrentThreadId();
}

HANDLE interrupt_event() {
    return main_thread == ::GetCurrentThreadId() ? main_threads_event() : nullptr;
}

void signal_main_thread(int signal) {
    // While one thread raises it, the C runtime gives another the default, which ends the process.
    static auto* mutex = new std::mutex;
    const std::scoped_lock lock(*mutex);
    std::raise(signal); // Python's handler only notes it, for the main thread.
    ::SetEvent(main_threads_event());
}

void accept_interrupts() {
    static std::once_flag once;
    std::call_once(once, [] {
        note_main_thread();
        std::thread([event = ::OpenEventW(SYNCHRONIZE, FALSE, interrupt_name(own_pid()).c_str())] {
            while (::WaitForSingleObject(event, INFINITE) == WAIT_OBJECT_0) {
                signal_main_thread(SIGINT);
            }
        }).detach();
    });
}

void ignore_signal(int /*signal*/) {}

signals_blocked::signals_blocked() = default;
signals_blocked::~signals_blocked() = default;

void catch_signals(std::initializer_list<int> /*signals*/) {
    ::SetConsoleCtrlHandler(
        [](DWORD event) -> BOOL {
            latest_signal = event == CTRL_C_EVENT ? SIGINT : SIGTERM;
            return TRUE;
        },
        TRUE);
}

int take_signal() {
    return latest_signal.exchange(0);
}

void filter_interrupts(interrupt_test /*passes*/) {}
void catch_interrupts(interrupt_test /*tell*/) {}
void read_in_handler(const std::string& /*path*/, std::span<std::byte> /*into*/) {}
void write_in_handler(const std::string& /*path*/, std::span<const std::byte> /*data*/) {}

} // namespace xspawn::os
