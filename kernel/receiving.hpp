// What the kernel needs of receiving that xeus-zmq 4.0 does not offer. It interposes zmq_msg_recv.
#pragma once

#include <string>

namespace xspawn::kernel {

// While one exists, a receive of this thread's that would wait fails with ENOMSG instead.
class without_waiting {
public:
    without_waiting();
    without_waiting(const without_waiting&) = delete;
    without_waiting& operator=(const without_waiting&) = delete;
    ~without_waiting();
};

// The content of the Jupyter message that this thread received last, as the sender wrote it. In
// xeus's parsed form, keys are sorted and integers beyond 64 bits have become floats.
std::string take_received_content();

} // namespace xspawn::kernel
