// A map's files, its line of progress and its workers' threads, for Python.

#include "base/time.hpp"
#include "jobs/item_store.hpp"
#include "jobs/tray.hpp"
#include "os/cores.hpp"
#include "python/item_values.hpp"
#include "ranks/map_progress.hpp"

namespace xspawn::python {
namespace {

using namespace jobs;

void bind_files(py::module_& module) {
    py::class_<item_writer>(module, "ItemWriter")
        .def(py::init([](const py::str& folder) { return item_writer(to_bytes(folder)); }))
        .def("make_tray", [](const item_writer& self,
                             int number) { return to_text(self.make_tray(number).string()); })
        .def("adopt",
             [](const item_writer& self, const py::str& job) { self.adopt(to_bytes(job)); })
        .def("add_results",
             [](item_writer& self, const record_batch& ended) { self.add_results(ended.bytes()); })
        .def("add_to_list",
             [](item_writer& self, const py::bytes& records) { self.add_to_list(records); })
        .def("catch_up", &item_writer::catch_up);
    py::class_<tray>(module, "Tray")
        .def(py::init<int>())
        .def_static("make_file", [](const py::str& path) { tray::make_file(to_bytes(path)); })
        .def("clear", &tray::clear)
        .def("close", &tray::close)
        .def("begun", &tray::begun)
        .def("records", [](const tray& self, std::size_t offset) {
            return std::make_unique<record_batch>(std::string(self.records(offset)));
        });
}

void bind_progress(py::module_& module) {
    using oldest_fields = std::tuple<std::int64_t, py::str, double>;
    py::class_<ranks::map_progress>(module, "MapProgress")
        .def(py::init<std::int64_t, double>())
        .def("line",
             [](ranks::map_progress& self, std::int64_t done, std::int64_t failed,
                std::optional<std::int64_t> total, const std::optional<oldest_fields>& given) {
                 std::optional<ranks::oldest_item> oldest;
                 if (given) {
                     const auto& [index, description, seconds] = *given;
                     oldest = {index, to_bytes(description), seconds};
                 }
                 return to_text(self.line({done, failed, total}, oldest, steady_time()));
             });
}

} // namespace

void bind_maps(py::module_& module) {
    bind_files(module);
    bind_progress(module);
    module.def("usable_cores", os::usable_cores);
    module.def("can_limit_loaded_libraries", os::can_limit_loaded_libraries);
    module.def("limit_loaded_libraries", [](int openblas, int mkl, int openmp) {
        os::limit_loaded_libraries({openblas, mkl, openmp});
    });
}

} // namespace xspawn::python
