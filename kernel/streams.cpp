#include "streams.hpp"

#include "os/descriptor.hpp"
#include "os/process.hpp"
#include "os/signal_filter.hpp"

#include <csignal>
#include <cstdio>
#include <iostream>

namespace xspawn::kernel {
namespace {

// A signal handler can reach nothing but plain globals.
struct {
    int log = -1;
    int error_pipe = -1;
    int pid = 0;
    std::array<char, 2048> recent{};
    std::atomic<std::size_t> size = 0;
} last_words; // NOLINT

void remember(std::string_view text) {
    auto& recent = last_words.recent;
    if (!text.empty()) {
        auto all = std::string(recent.data(), last_words.size).append(text);
        last_words.size = all.copy(recent.data(), recent.size(),
                                   all.size() - std::min(all.size(), recent.size()));
    }
}

// Runs after Python's faulthandler, which has written the stacks and raised the signal again.
void on_crash(int signal) {
    if (os::own_pid() == last_words.pid) {
        const int log = last_words.log;
        os::write_once(log, "xspawn: the kernel crashed. The last of its stderr:\n");
        os::write_once(log, {last_words.recent.data(), last_words.size});
        std::array<char, 4096> unread{};
        if (os::bytes_waiting(last_words.error_pipe) > 0) {
            os::write_once(log, os::read_once(last_words.error_pipe, unread));
        }
    }
    std::signal(signal, SIG_DFL);
    std::raise(signal);
}

thread_local bool to_log = false; // NOLINT

class error_buffer final : public std::streambuf {
    std::streamsize xsputn(const char* text, std::streamsize size) override {
        const auto count = static_cast<std::size_t>(size);
        if (to_log) {
            os::write_once(last_words.log, {text, count});
            return size;
        }
        return static_cast<std::streamsize>(std::fwrite(text, 1, count, stderr));
    }

    int_type overflow(int_type letter) override {
        const char text = traits_type::to_char_type(letter);
        return letter == traits_type::eof() || xsputn(&text, 1) == 1 ? 0 : traits_type::eof();
    }
};

} // namespace

notes_to_log::notes_to_log() : m_before(std::exchange(to_log, true)) {}

notes_to_log::~notes_to_log() {
    to_log = m_before;
}

int capture_streams(relay::event_loop& loop) {
    auto out = os::make_pipe();
    auto err = os::make_pipe();
    last_words.log = os::duplicate(2).release();
    last_words.error_pipe = err.read.get();
    last_words.pid = os::own_pid();
    os::redirect(out.write.get(), 1);
    os::redirect(err.write.get(), 2);
    os::buffer_c_lines();
    auto* const errors = new error_buffer; // Libraries write until the very end.
    std::cerr.rdbuf(errors);
    std::clog.rdbuf(errors);
    loop.listen(std::move(out.read), std::move(err.read), remember);
    for (const int signal : {SIGSEGV, SIGABRT, os::sigbus, SIGFPE, SIGILL}) {
        std::signal(signal, on_crash);
    }
    return last_words.log;
}

} // namespace xspawn::kernel
