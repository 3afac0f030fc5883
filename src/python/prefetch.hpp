// Asking the processor for memory that a walk will soon read.
#pragma once

namespace xspawn::python {

// A stale address is harmless. A null one would cost a walk through the page tables each time.
inline void prefetch(const void* address) {
    if (address != nullptr) {
        __builtin_prefetch(address);
    }
}

} // namespace xspawn::python
