// The time of day, in this host's zone.
#pragma once

#include <ctime>

namespace xspawn::os {

std::tm local_parts(std::time_t time);

} // namespace xspawn::os
