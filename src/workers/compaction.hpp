// Making later workers of a notebook cheaper, by moving memory into huge pages between cells.
#pragma once

#include <string>
#include <vector>

namespace xspawn::workers {

// Starts a thread that ends when it has been through the files of these stored values and, if it is
// asked to, through this process's memory. It also ends at `stop_compaction`.
void start_compaction(std::vector<std::string> files, bool with_own_memory);
// It does not wait for that thread, which finishes the huge page that it has begun.
void stop_compaction();

} // namespace xspawn::workers
