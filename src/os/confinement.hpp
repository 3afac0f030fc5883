// Taking from this process, for good, the means to have an effect outside itself.
//
// It is for code that is run a second time only for its result. It stops accidents, also those of
// native code. It is no defence against code that means to get out.
#pragma once

namespace xspawn::os {

// From now on, the calling thread and those that it starts cannot change files outside /dev and
// /proc/self/task, and no thread can make a connection or start a process. Such a call fails with
// EACCES or EPERM.
// A system that lacks the means (Landlock for files, seccomp for the rest) leaves that part out.
void confine();

} // namespace xspawn::os
