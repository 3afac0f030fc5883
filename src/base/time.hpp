// The two clocks, in seconds.
#pragma once

#include <chrono>

namespace xspawn {

template <class Clock>
double seconds_on() {
    return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
}

// It only moves forward, and not while the host sleeps.
constexpr auto steady_time = seconds_on<std::chrono::steady_clock>;
// Since 1970.
constexpr auto wall_time = seconds_on<std::chrono::system_clock>;

} // namespace xspawn
