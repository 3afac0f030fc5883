#include "os/cores.hpp"

#include "os/descriptor.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>
#include <thread>

namespace xspawn::os {
namespace {

namespace fs = std::filesystem;

// The text is a quota and a period. Without a limit, the quota is "max" or -1.
double cores_in(const std::string& text) {
    double quota = 0;
    double period = 0;
    std::istringstream(text) >> quota >> period;
    return quota > 0 && period > 0 ? quota / period : HUGE_VAL;
}

// A control group is held to the quota of each group above it too.
double cores_by_quota() {
    const fs::path root = "/sys/fs/cgroup";
    double fewest = std::min(cores_in(read_file(root / "cpu.max")),
                             cores_in(read_file(root / "cpu/cpu.cfs_quota_us") + " " +
                                      read_file(root / "cpu/cpu.cfs_period_us")));
    std::istringstream groups(read_file("/proc/self/cgroup"));
    for (std::string line; std::getline(groups, line);) {
        constexpr std::string_view unified = "0::/";
        if (!line.starts_with(unified)) {
            continue;
        }
        for (fs::path at = line.substr(unified.size()); !at.empty(); at = at.parent_path()) {
            fewest = std::min(fewest, cores_in(read_file(root / at / "cpu.max")));
        }
    }
    return fewest;
}

std::vector<std::string> loaded_libraries() {
    std::vector<std::string> names;
    const auto add = [](dl_phdr_info* library, std::size_t /*size*/, void* into) {
        static_cast<std::vector<std::string>*>(into)->emplace_back(library->dlpi_name);
        return 0;
    };
    ::dl_iterate_phdr(add, &names);
    return names;
}

} // namespace

int usable_cores() {
    cpu_set_t allowed;
    const int count = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                          ? CPU_COUNT(&allowed)
                          : static_cast<int>(std::thread::hardware_concurrency());
    return std::max(1, static_cast<int>(std::min<double>(count, std::ceil(cores_by_quota()))));
}

bool can_limit_loaded_libraries() {
    return true;
}

void limit_loaded_libraries(const thread_counts& wanted) {
    // The wheels of numpy and scipy give their copies of OpenBLAS a prefix and a suffix.
    const std::vector<std::pair<const char*, int>> setters{
        {"openblas_set_num_threads", wanted.openblas},
        {"openblas_set_num_threads64_", wanted.openblas},
        {"scipy_openblas_set_num_threads", wanted.openblas},
        {"scipy_openblas_set_num_threads64_", wanted.openblas},
        {"MKL_Set_Num_Threads", wanted.mkl},
        {"omp_set_num_threads", wanted.openmp}};
    std::set<void*> called;
    for (const auto& name : loaded_libraries()) {
        void* library = ::dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
        if (library == nullptr) {
            continue;
        }
        for (const auto& [symbol, count] : setters) {
            void* setter = count > 0 ? ::dlsym(library, symbol) : nullptr;
            if (setter != nullptr && called.insert(setter).second) {
                reinterpret_cast<void (*)(int)>(setter)(count);
            }
        }
        ::dlclose(library);
    }
}

} // namespace xspawn::os
