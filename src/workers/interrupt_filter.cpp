#include "workers/interrupt_filter.hpp"

#include "os/signal_filter.hpp"

#include <chrono>
#include <thread>

namespace xspawn::workers {
namespace {

using namespace std::chrono_literals;

constexpr const char* file_name = "interrupt";

struct press {
    std::int64_t time = 0;
    std::int64_t sender = 0;
};

// A signal handler can reach nothing but plain globals.
struct {
    std::string file;
    const status_page* status = nullptr;
    std::int64_t handled_until = 0;
} known; // NOLINT

bool note(int sender) {
    const press now{std::chrono::steady_clock::now().time_since_epoch().count(), sender};
    os::write_in_handler(known.file, std::as_bytes(std::span(&now, 1)));
    return false;
}

bool is_meant(int sender) {
    if (sender == 0 || known.status->is_cancelled(known.status->cell())) {
        return true;
    }
    // The guardian's turn may come after ours.
    for (int tries = 0; tries < 20; ++tries, std::this_thread::sleep_for(5ms)) {
        press latest;
        os::read_in_handler(known.file, std::as_writable_bytes(std::span(&latest, 1)));
        if (latest.sender == sender && latest.time > known.handled_until) {
            known.handled_until = latest.time;
            return false;
        }
    }
    return true;
}

} // namespace

void note_interrupts(const std::filesystem::path& folder) {
    known.file = (folder / file_name).string();
    os::catch_interrupts(note);
}

void filter_interrupts(const std::filesystem::path& folder, const status_page& status) {
    if (known.status != &status) {
        known = {(folder / file_name).string(), &status, status.made_at()};
    }
    os::filter_interrupts(is_meant);
}

} // namespace xspawn::workers
