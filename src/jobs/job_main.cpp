// xspawn-job supervise FOLDER OWNER_PID   with the job's lock at descriptor 3
// xspawn-job agent FOLDER PYTHON
// xspawn-job keep FOLDER                  see keeper.hpp
// xspawn-job devices                      prints the number of CUDA devices

#include "jobs/agent.hpp"
#include "jobs/keeper.hpp"
#include "jobs/supervisor.hpp"
#include "os/cuda.hpp"
#include "os/program.hpp"

#include <iostream>

int main(int argc, char** argv) try {
    using namespace xspawn;
    const std::vector<std::string> words(argv + 1, argv + argc);
    os::ignore_signal(os::sigpipe);
    if (words.size() == 3 && words[0] == "supervise") {
        const jobs::job work(words[1]);
        os::leave_session();
        jobs::supervise_job(work, std::stoi(words[2]));
        return 0;
    }
    if (words.size() == 3 && words[0] == "agent") {
        return jobs::run_agent(jobs::job(words[1]), words[2]);
    }
    if (words.size() == 2 && words[0] == "keep") {
        jobs::keep_job(jobs::job(words[1]));
        return 0;
    }
    if (words.size() == 1 && words[0] == "devices") {
        std::cout << os::count_cuda_devices() << '\n';
        return 0;
    }
    std::cerr << "This program is a part of xspawn. See `xspawn --help`.\n";
    return 2;
} catch (const std::exception& error) {
    std::cerr << "xspawn: " << error.what() << '\n';
    return 1;
}
