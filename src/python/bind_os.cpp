// What Python needs of src/os/ directly.

#include "base/time.hpp"
#include "os/confinement.hpp"
#include "os/cuda.hpp"
#include "os/mapping.hpp"
#include "os/platform.hpp"
#include "os/process.hpp"
#include "os/survey.hpp"
#include "python/bindings.hpp"

#include <cstdio>

namespace xspawn::python {

void bind_os(py::module_& module) {
    module.attr("FORKS_BY_DEFAULT") = os::this_platform.forks_by_default;
    module.attr("PROGRAM_SUFFIX") = os::this_platform.program_suffix;
    module.attr("STACK_SIGNAL") = os::stack_signal();
    module.attr("PROMPT_SIGNAL") = os::prompt_signal();
    module.def("steady_time", [] { return steady_time(); });
    module.def("accept_interrupts", os::accept_interrupts);
    module.def("note_main_thread", os::note_main_thread);
    module.def("signal_main_thread", os::signal_main_thread);
    module.def("thread_switches", os::thread_switches);
    module.def("identity_of", os::identity_of);
    module.def("peek_at_child", os::peek_at_child);
    module.def("try_reap", os::try_reap);
    module.def("await_child", [](int pid) {
        patiently(
            [&] { return os::await_child(pid) ? os::transfer::done : os::transfer::interrupted; });
    });
    module.def("environment", [] { return from_json(os::own_environment()); });
    module.def("open_exit_signal", [](int pid) { return os::open_exit_signal(pid).release(); });
    module.def("can_adopt", os::can_adopt);
    module.def("own_threads", os::own_threads);
    module.def("own_descriptors", os::own_descriptors);
    module.def("is_address", [](const py::int_& number) {
        int overflow = 0;
        return os::is_address(PyLong_AsLongLongAndOverflow(number.ptr(), &overflow));
    });
    module.def("name_thread", os::name_thread);
    module.def("file_behind", [](int fd) { return to_text(os::file_behind(os::own_pid(), fd)); });
    module.def("signal_name", os::signal_name);
    module.def("cuda_initialised", os::cuda_initialised);
    module.def("count_cuda_devices", os::count_cuda_devices);
    module.def("is_pinned", os::is_pinned);
    module.def("confine", os::confine);
    module.def("buffer_c_lines", os::buffer_c_lines);
    module.def("flush_c_streams", [] { std::fflush(nullptr); });
}

} // namespace xspawn::python
