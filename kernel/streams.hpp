// The kernel's own stdout and stderr: pipes that the relay reads, so that native code and
// subprocesses are heard too.
#pragma once

#include "relay/event_loop.hpp"

namespace xspawn::kernel {

// Must be called before Python starts. Returns a descriptor for the server's log, which is what
// stderr was. If the kernel crashes, the last of what was written to stderr goes there.
int capture_streams(relay::event_loop& loop);

// While one exists, this thread's std::cerr and std::clog go to the server's log. xeus writes its
// notes there, which are of no use in a cell.
class notes_to_log {
public:
    notes_to_log();
    notes_to_log(const notes_to_log&) = delete;
    notes_to_log& operator=(const notes_to_log&) = delete;
    ~notes_to_log();

private:
    bool m_before;
};

} // namespace xspawn::kernel
