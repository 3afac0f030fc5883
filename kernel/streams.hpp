// The kernel's own stdout and stderr: pipes that the relay reads, so that native code and
// subprocesses are heard too.
#pragma once

#include "relay/hub.hpp"

namespace xspawn::kernel {

// Must be called before Python starts. Returns a descriptor for the server's log, which is what
// stderr was. If the kernel crashes, the last of what was written to stderr goes there.
int capture_streams(relay::hub& hub);

} // namespace xspawn::kernel
