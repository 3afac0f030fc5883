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
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    checked(stack == MAP_FAILED ? -1 : 0, "cannot make a large stack");
    const std::function<void()> bound = [&] { call({static_cast<char*>(stack), bytes}); };
    ucontext_t caller{};
    ucontext_t callee{};
    ::getcontext(&callee);
    callee.uc_stack = {stack, 0, bytes};
    callee.uc_link = &caller;
    pending = &bound;
    ::makecontext(&callee, enter, 0);
    ::swapcontext(&caller, &callee);
    pending = nullptr;
    ::munmap(stack, bytes);
}

} // namespace xspawn::os
