// Stands in for CUDA's driver and runtime, so that a CUDA build of torch runs with no GPU. It has
// three devices of 1 GiB, whose memory is files in the folder $STAND_IN. It allocates, copies,
// shares, and keeps track of contexts, but runs no kernel. A file named "fault" there makes the
// next wait for a device fail.
// NOLINTBEGIN

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

namespace {

constexpr std::size_t capacity = std::size_t{1} << 30U;
constexpr int out_of_memory = 2, not_initialised = 3, no_device = 100, illegal_address = 700;

struct block {
    std::size_t size;
    int device; // -1 for pinned host memory.
    std::string file;
};
struct handle {
    char name[64];
};

auto& blocks = *new std::map<std::uintptr_t, block>;
thread_local int current = 0;
int owner = 0;
bool contexts[3];

std::string path(const std::string& name) {
    return std::string(std::getenv("STAND_IN")) + "/" + name;
}

int count() {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return visible ? static_cast<int>(std::strlen(visible) + 1) / 2 : 3;
}

int physical(int device) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return visible ? visible[2 * device] - '0' : device;
}

int start() {
    owner = owner ? owner : getpid();
    return owner != getpid() ? not_initialised : count() ? 0 : no_device;
}

int use() {
    contexts[current] = true;
    return start();
}

std::size_t taken() {
    std::size_t sum = 0;
    DIR* folder = opendir(path("").c_str());
    while (const auto* entry = readdir(folder)) {
        struct stat facts{};
        int device = 0, pid = 0;
        if (std::sscanf(entry->d_name, "%d-%d", &device, &pid) == 2 &&
            device == physical(current) && kill(pid, 0) == 0 &&
            stat(path(entry->d_name).c_str(), &facts) == 0) {
            sum += static_cast<std::size_t>(facts.st_size);
        }
    }
    closedir(folder);
    return sum;
}

int map_file(void** into, const std::string& name, std::size_t size) {
    const int fd = open(path(name).c_str(), O_RDWR | O_CREAT, 0600);
    size = size ? (ftruncate(fd, size) == 0 ? size : 0) : lseek(fd, 0, SEEK_END);
    *into = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    blocks[reinterpret_cast<std::uintptr_t>(*into)] = {size, current, name};
    return use();
}

const block* block_at(std::uintptr_t address) {
    auto found = blocks.upper_bound(address);
    return found != blocks.begin() && address - (--found)->first < found->second.size
               ? &found->second
               : nullptr;
}

int wait() {
    return unlink(path("fault").c_str()) == 0 ? illegal_address : use();
}

} // namespace

#define SUCCEEDS(name)                                                                             \
    int name() {                                                                                   \
        return 0;                                                                                  \
    }
#define GIVES(name, value, ...)                                                                    \
    int name(__VA_ARGS__) {                                                                        \
        *into = value;                                                                             \
        return 0;                                                                                  \
    }

extern "C" {

int cuInit(unsigned) {
    return start();
}
int cuDeviceGetCount(int* into) {
    *into = count();
    return owner == getpid() ? 0 : not_initialised;
}
int cuDevicePrimaryCtxGetState(int device, unsigned*, int* active) {
    *active = contexts[device];
    return 0;
}
int cuPointerGetAttribute(unsigned* into, int, std::uintptr_t address) {
    const auto* found = block_at(address);
    *into = found && found->device < 0 ? 1 : 2;
    return found ? 0 : 1;
}
int cudaGetDeviceCount(int* into) {
    *into = count();
    return start();
}
int cudaGetDevice(int* into) {
    *into = current;
    return start();
}
int cudaSetDevice(int device) {
    current = device;
    return use();
}
int cudaGetDeviceProperties_v2(char* into, int device) {
    std::memset(into, 0, 1032);
    std::strcpy(into, "Stand-in");
    into[256] = static_cast<char>(physical(device)); // Its UUID.
    std::memcpy(into + 288, &capacity, sizeof capacity);
    into[360] = 8; // Its compute capability.
    return start();
}
int cudaMemGetInfo(std::size_t* free, std::size_t* total) {
    *free = capacity - taken();
    *total = capacity;
    return use();
}
int cudaMalloc(void** into, std::size_t size) {
    static int number = 0;
    const auto name = std::to_string(physical(current)) + "-" + std::to_string(getpid()) + "-";
    return taken() + size > capacity ? out_of_memory
                                     : map_file(into, name + std::to_string(++number), size);
}
int cudaFree(void* address) {
    if (auto gone = blocks.extract(reinterpret_cast<std::uintptr_t>(address))) {
        munmap(address, gone.mapped().size);
        unlink(path(gone.mapped().file).c_str());
    }
    return use();
}
int cudaHostAlloc(void** into, std::size_t size, unsigned) {
    *into = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    blocks[reinterpret_cast<std::uintptr_t>(*into)] = {size, -1, ""};
    return use();
}
int cudaPointerGetAttributes(int* into, std::uintptr_t address) {
    const auto* found = block_at(address);
    into[0] = !found ? 0 : found->device < 0 ? 1 : 2;
    into[1] = found && found->device > 0 ? found->device : 0;
    return 0;
}
int cudaMemcpyAsync(void* to, const void* from, std::size_t size) {
    std::memmove(to, from, size);
    return use();
}
int cudaMemcpyPeerAsync(void* to, int, const void* from, int, std::size_t size) {
    return cudaMemcpyAsync(to, from, size);
}
int cudaIpcGetMemHandle(handle* into, std::uintptr_t address) {
    *into = {};
    block_at(address)->file.copy(into->name, sizeof into->name - 1);
    return 0;
}
int cudaIpcOpenMemHandle(void** into, handle given, unsigned) {
    return map_file(into, given.name, 0);
}
int cudaDeviceSynchronize() {
    return wait();
}
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = *greatest = 0;
    return 0;
}
const char* cudaGetErrorString(int code) {
    return code == illegal_address ? "an illegal memory access was encountered"
           : code == out_of_memory ? "out of memory"
                                   : "initialization error";
}

GIVES(cudaDriverGetVersion, 12090, int* into)
GIVES(cudaStreamIsCapturing, 0, void*, int* into)
GIVES(cudaStreamGetCaptureInfo_v2, 0, void*, int* into)
GIVES(cudaDeviceCanAccessPeer, 0, int* into)
GIVES(cudaEventCreateWithFlags, &owner, void** into)
GIVES(cudaStreamCreateWithPriority, &owner, void** into)
GIVES(cudaIpcOpenEventHandle, &owner, void** into)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaIpcGetEventHandle)
SUCCEEDS(cudaIpcCloseMemHandle)
SUCCEEDS(cudaFreeHost)
SUCCEEDS(cudaLaunchKernel)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
}
// NOLINTEND
