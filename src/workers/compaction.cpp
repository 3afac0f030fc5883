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

void start_compaction(std::vector<std::string> files, bool with_own_memory) {
    const os::signals_blocked blocked;
    std::thread([own_turn = ++turn, files = std::move(files), with_own_memory] {
        os::name_thread(os::own_thread_id(), own_thread_name);
        const auto may_go_on = [&] { return turn == own_turn; };
        for (const auto& file : files) {
            os::merge_file_into_huge_pages(file, may_go_on);
        }
        if (with_own_memory) {
            os::merge_into_huge_pages(may_go_on);
        }
    }).detach();
}

void stop_compaction() {
    ++turn;
}

} // namespace xspawn::workers
