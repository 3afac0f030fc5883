// Making later forks of a notebook cheaper, by moving its memory into huge pages between cells.
#pragma once

namespace xspawn::workers {

// Starts a thread that ends when it has been through the memory, or at `stop_compaction`.
void start_compaction();
// It does not wait for that thread, which finishes the huge page that it has begun.
void stop_compaction();

} // namespace xspawn::workers
