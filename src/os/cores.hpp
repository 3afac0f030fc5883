// How many cores this process may use, and how many threads its numeric libraries use.
#pragma once

namespace xspawn::os {

// The cores that the scheduler and the control group's quota leave to this process; at least 1.
int usable_cores();

// Whether `limit_loaded_libraries` works here. Elsewhere a worker must be started with the limit.
bool can_limit_loaded_libraries();
// Sets the number of threads in each copy of OpenBLAS, MKL and OpenMP that is loaded, since these
// read their variables only once. A count of 0 leaves that library alone.
struct thread_counts {
    int openblas = 0;
    int mkl = 0;
    int openmp = 0;
};
void limit_loaded_libraries(const thread_counts& wanted);

} // namespace xspawn::os
