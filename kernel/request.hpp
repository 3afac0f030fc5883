// A message from a front end.
#pragma once

#include <xeus/xmessage.hpp>

namespace xspawn::kernel {

struct request {
    xeus::xmessage message;
    std::string exact_content; // See take_received_content.
    bool is_behind_error = false;
};

} // namespace xspawn::kernel
