#include "diagnose/advice.hpp"

#include <algorithm>
#include <array>

namespace xspawn::diagnose {
namespace {

struct known_error {
    std::vector<std::string_view> signs; // Any one of them.
    std::string_view advice;
};

const std::vector<known_error>& known_errors() {
    static const std::vector<known_error> table = {
        {{"Cannot re-initialize CUDA in forked subprocess", "CUDA error: initialization error",
          "fork after CUDA"},
         "A forked process cannot use CUDA once its parent has initialised it. Drop the explicit "
         "\"fork\" start method: with none chosen, xspawn then starts clean workers."},
        {{"finished its bootstrapping phase"},
         "A script or module starts processes while it is being imported, so each new process "
         "would start more. Put that code under `if __name__ == \"__main__\":`, or run the script "
         "with %run, which needs no guard."},
        {{"Address already in use", "address already in use", "EADDRINUSE"},
         "The port is in use, by an earlier run or by another user of this host. Choose another "
         "port (MASTER_PORT for torch), or end the earlier run; %xspawn ps lists this kernel's."},
        {{"insufficient shared memory", "out of shared memory", "unable to allocate shared memory",
          "unable to write to file </torch_", "unable to resize file </torch_", "by SIGBUS"},
         "Shared memory (/dev/shm) is probably exhausted. Use fewer workers or smaller batches, or "
         "enlarge it (--shm-size for a container)."},
        {{"WinError 1455", "paging file is too small"},
         "Windows has reached its commit limit. It charges each worker and template in full for "
         "every library and large value that it maps, although they share that memory. Use fewer "
         "workers, lower the option warm_memory, or enlarge the paging file."},
        {{"daemonic processes are not allowed to have children"},
         "Pool and DataLoader workers are daemonic and may not start processes. Use "
         "concurrent.futures.ProcessPoolExecutor for the outer level, or num_workers=0 inside."},
        {{"main process disappeared"},
         "\"main process disappeared\" is an after-effect: these helpers lost the process that "
         "started them. The cause is the first failure."},
        {{"use mpirun", "use 'mpirun'", "with mpirun", "using mpirun", "using 'mpirun'"},
         "MindSpore's init() found no launcher. Run it with xspawn.launch(..., "
         "engine=\"mindspore\"), "
         "which sets MS_ROLE and its other cluster variables and needs no mpirun. "
         "Check also that device_target matches the hardware."},
        {{"Distributed package doesn't have NCCL", "ProcessGroupNCCL is only supported with GPUs",
          "No backend type associated with device type", "to use 'hccl'", "to use 'nccl'"},
         "The communication backend does not match the device. Use gloo (mccl in MindSpore) for "
         "the CPU, nccl for NVIDIA GPUs and hccl for Ascend, with the tensors on that device."},
        {{"Duplicate GPU detected"},
         "NCCL needs a GPU for each rank. Call torch.cuda.set_device(LOCAL_RANK) first, and start "
         "no more ranks than there are GPUs (nprocs=\"gpu\")."},
        {{"_finalize_join"},
         "A process cannot end until what it has put in a queue is taken. Get the items first, "
         "and join the process afterwards."},
    };
    return table;
}

template <class Signs>
bool mentions_any(std::string_view text, const Signs& signs) {
    return std::ranges::any_of(signs, [&](auto sign) { return text.find(sign) != text.npos; });
}

} // namespace

std::vector<std::string> advice_for(std::string_view text) {
    std::vector<std::string> found;
    for (const auto& error : known_errors()) {
        if (mentions_any(text, error.signs)) {
            found.emplace_back(error.advice);
        }
    }
    return found;
}

bool is_knock_on(std::string_view text) {
    static constexpr std::array signs = std::to_array<std::string_view>(
        {"Connection closed by peer", "Connection reset by peer", "Connection refused",
         "Broken pipe", "BrokenPipeError", "ConnectionResetError", "BrokenBarrierError",
         "Connection was likely closed", "remote process exited", "main process disappeared",
         "Socket closed", "Read error ["});
    // A bare EOFError is a closed connection; with a message it is usually a cut-off file.
    return text == "EOFError: " || mentions_any(text, signs);
}

} // namespace xspawn::diagnose
