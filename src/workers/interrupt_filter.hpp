// VS Code's stop button sends SIGINT to every descendant of the kernel, whichever cell it works
// for. Nobody signals the guardian alone, so it notes each SIGINT that it gets, and a worker drops
// one that the same process has sent to both. The relay then stops the running cell's workers as
// usual.
#pragma once

#include "workers/status_page.hpp"

#include <filesystem>

namespace xspawn::workers {

// For the guardian. `folder` is the workspace's.
void note_interrupts(const std::filesystem::path& folder);

// For a worker: stands in front of the handler that SIGINT has now. `status` must last.
void filter_interrupts(const std::filesystem::path& folder, const status_page& status);

} // namespace xspawn::workers
