// What glibc's malloc has in the heap that it grows with brk.

#include "os/linux/proc.hpp"
#include "os/mapping.hpp"

#include <unistd.h>

namespace xspawn::os {
namespace {

constexpr std::uintptr_t alignment = 2 * sizeof(void*);
constexpr std::uintptr_t previous_is_in_use = 1;

// This is zero where the system does not tell, as under gVisor.
std::uintptr_t start_of_heap() {
    constexpr std::size_t start_brk = 44;
    const auto fields = fields_of(proc_file(::getpid(), "stat"));
    return fields.size() > start_brk ? number(fields[start_brk]) : 0;
}

// The word before a block has the block's size, and a flag about the block before it. The result is
// zero for an address at which no block can be.
std::uintptr_t header_of(std::uintptr_t block) {
    const auto end = reinterpret_cast<std::uintptr_t>(::sbrk(0));
    if (block % alignment != 0 || block >= end) {
        return 0;
    }
    static const std::uintptr_t start = start_of_heap();
    if (start == 0 || block < start + alignment) {
        return 0;
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address is in the heap.
    return *reinterpret_cast<const std::uintptr_t*>(block - sizeof(std::uintptr_t));
}

} // namespace

bool is_heap_block(std::uintptr_t address) {
    const std::uintptr_t size = header_of(address) & ~previous_is_in_use;
    const std::uintptr_t next = address + size;
    return next > address && (header_of(next) & previous_is_in_use) != 0;
}

} // namespace xspawn::os
