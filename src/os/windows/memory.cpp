// Mappings and stacks.

#include "os/mapping.hpp"
#include "os/stack.hpp"
#include "os/survey.hpp"
#include "os/windows/handles.hpp"

namespace xspawn::os {

mapping::mapping(int fd, sharing mode) {
    const bool is_shared = mode == sharing::shared;
    LARGE_INTEGER size{};
    require(::GetFileSizeEx(handle_of(fd), &size), "cannot map a file");
    const handle section(::CreateFileMappingW(
        handle_of(fd), nullptr, is_shared ? PAGE_READWRITE : PAGE_WRITECOPY, 0, 0, nullptr));
    require(section != nullptr, "cannot map a file");
    void* start =
        ::MapViewOfFile(section.get(), is_shared ? FILE_MAP_WRITE : FILE_MAP_COPY, 0, 0, 0);
    require(start != nullptr, "cannot map a file");
    m_bytes = {static_cast<char*>(start), static_cast<std::size_t>(size.QuadPart)};
}

mapping::mapping(const std::filesystem::path& path)
    : mapping(descriptor_of(open_file(path, GENERIC_READ, OPEN_EXISTING),
                            "cannot open " + path.string())
                  .get(),
              sharing::copy_on_write) {}

mapping::~mapping() {
    if (!m_bytes.empty()) {
        ::UnmapViewOfFile(m_bytes.data());
    }
}

bool is_mapped(std::uintptr_t address) {
    MEMORY_BASIC_INFORMATION found{};
    return ::VirtualQuery(reinterpret_cast<void*>(address), &found, sizeof found) != 0 &&
           found.State != MEM_FREE;
}

std::vector<shared_region> shared_regions() {
    std::vector<shared_region> regions;
    MEMORY_BASIC_INFORMATION found{};
    for (std::uintptr_t at = 0;
         ::VirtualQuery(reinterpret_cast<void*>(at), &found, sizeof found) != 0;
         at += found.RegionSize) {
        // The system does not tell a view's offset in its file, so no path is given.
        if (found.Type == MEM_MAPPED && found.AllocationProtect == PAGE_READWRITE) {
            regions.push_back({.start = at, .end = at + found.RegionSize, .writable = true});
        }
    }
    return regions;
}

void run_on_new_stack(std::size_t bytes, const std::function<void(std::span<char>)>& call) {
    thread_local void* running = nullptr; // This thread's present fiber, if it has one.
    void* const outer = running;
    void* const caller = outer != nullptr ? outer : ::ConvertThreadToFiber(nullptr);
    require(caller != nullptr, "cannot make a large stack");
    struct work {
        const std::function<void(std::span<char>)>& call;
        void* caller;
    } given{call, caller};
    const auto enter = [](void* argument) {
        const auto& own = *static_cast<work*>(argument);
        ULONG_PTR low = 0;
        ULONG_PTR high = 0;
        ::GetCurrentThreadStackLimits(&low, &high);
        own.call({reinterpret_cast<char*>(low), high - low});
        ::SwitchToFiber(own.caller);
    };
    void* fiber = ::CreateFiberEx(0, bytes, 0, enter, &given);
    if (fiber != nullptr) {
        ::SwitchToFiber(running = fiber);
        running = outer;
        ::DeleteFiber(fiber);
    }
    if (outer == nullptr) {
        ::ConvertFiberToThread();
    }
    require(fiber != nullptr, "cannot make a large stack");
}

} // namespace xspawn::os
