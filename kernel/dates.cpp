// xeus 6.0 drops the leading zeros of its microseconds, so that one date in ten is up to a second
// late, and cells seem to end before they start. This definition stands in front of its own.

#include <xeus/xmessage.hpp>

#include <fmt/chrono.h>

__attribute__((visibility("default"))) std::string xeus::iso8601_now() {
    const auto now = std::chrono::system_clock::now();
    return fmt::format("{:%FT%T}Z", std::chrono::floor<std::chrono::microseconds>(now));
}
