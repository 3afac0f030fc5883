#include "workers/compaction.hpp"

#include "os/huge_pages.hpp"
#include "os/process.hpp"
#include "os/signals.hpp"
#include "os/survey.hpp"
#include "workers/fork_threads.hpp"

#include <atomic>
#include <cstdint>
#include <thread>

namespace xspawn::workers {
namespace {

// A thread goes on for as long as this is the number that it was started with.
std::atomic<std::uint64_t> turn = 0;

} // namespace

void start_compaction() {
    const os::signals_blocked blocked;
    std::thread([own_turn = ++turn] {
        os::name_thread(os::own_thread_id(), own_thread_name);
        os::merge_into_huge_pages([&] { return turn == own_turn; });
    }).detach();
}

void stop_compaction() {
    ++turn;
}

} // namespace xspawn::workers
