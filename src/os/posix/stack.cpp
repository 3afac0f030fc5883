#include "os/stack.hpp"

#include "os/descriptor.hpp"

#include <sys/mman.h>
#include <ucontext.h>

namespace xspawn::os {
namespace {

thread_local const std::function<void()>* pending = nullptr;

void enter() {
    (*pending)();
}

} // namespace

void run_on_new_stack(std::size_t bytes, const std::function<void(std::span<char>)>& call) {
    void* stack = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    checked(stack == MAP_FAILED ? -1 : 0, "cannot make a large stack");
    const std::function<void()> bound = [&] { call({static_cast<char*>(stack), bytes}); };
    ucontext_t caller{};
    ucontext_t callee{};
    ::getcontext(&callee);
    // Only its top is named, since some systems clear all that they are told of.
    constexpr std::size_t top = std::size_t{64} << 10U;
    callee.uc_stack.ss_sp = static_cast<char*>(stack) + bytes - top;
    callee.uc_stack.ss_size = top;
    callee.uc_link = &caller;
    pending = &bound;
    ::makecontext(&callee, enter, 0);
    ::swapcontext(&caller, &callee);
    pending = nullptr;
    ::munmap(stack, bytes);
}

} // namespace xspawn::os
