// What is the same on all systems.

#include "os/packet.hpp"
#include "os/program.hpp"

#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <thread>

namespace xspawn::os {

namespace {

std::string describe_exception(unsigned code) {
    static const std::map<unsigned, std::string> names = {
        {0xC0000005, "an access violation"},    {0xC0000006, "an error in a mapped file"},
        {0xC000001D, "an illegal instruction"}, {0xC0000094, "a division by zero"},
        {0xC00000FD, "a stack overflow"},       {0xC0000135, "a missing DLL"},
        {0xC0000374, "a corrupted heap"},       {0xC0000409, "an abort"}};
    std::array<char, 16> number{};
    std::snprintf(number.data(), number.size(), "0x%08X", code);
    return "crashed with " + (names.contains(code) ? names.at(code) : "an exception") + " (" +
           number.data() + ")";
}

} // namespace

descriptor& descriptor::operator=(descriptor&& other) noexcept {
    if (this != &other) {
        close();
        m_fd = other.release();
    }
    return *this;
}

int checked(long result, const std::string& what) {
    if (result < 0) {
        throw std::system_error(errno, std::generic_category(), what);
    }
    return static_cast<int>(result);
}

bool deliver(int socket, std::string_view data, std::span<const int> fds) {
    auto result = transfer::interrupted;
    while (result == transfer::interrupted) {
        result = send_packet(socket, data, fds);
    }
    return result == transfer::done;
}

bool collect(int socket, packet& into) {
    auto result = transfer::interrupted;
    while (result == transfer::interrupted) {
        result = receive_packet(socket, into);
    }
    return result == transfer::done;
}

std::string describe_exit(int code) {
    if (code == unknown_exit) {
        return "was killed or ended abruptly; the system does not tell which";
    }
    if (is_exception_code(code)) {
        return describe_exception(static_cast<unsigned>(code));
    }
    return code < 0 ? "was killed by " + signal_name(-code)
                    : "exited with code " + std::to_string(code);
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
    return {running.exit_code().value_or(-sigkill), text};
}

child::~child() {
    if (!exit_code()) {
        signal(sigkill);
        kill_and_reap(m_pid);
    }
}

std::optional<int> child::exit_code() {
    if (!m_exit_code) {
        m_exit_code = peek_at_child(m_pid);
        if (m_exit_code) {
            try_reap(m_pid);
        } else if (!exists(m_pid)) {
            m_exit_code = 0; // Somebody else has reaped it, and its code is lost.
        }
    }
    return m_exit_code;
}

void child::signal(int signal) {
    if (!exit_code()) {
        signal_group(m_pid, signal);
    }
}

} // namespace xspawn::os
