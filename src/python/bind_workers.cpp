// Packets, status pages, the starter and the template server, for Python.
// Descriptors cross as plain numbers; the side that gets a new one must close it.

#include "base/options.hpp"
#include "os/cuda.hpp"
#include "os/survey.hpp"
#include "python/bindings.hpp"
#include "workers/interrupt_filter.hpp"
#include "workers/starter.hpp"
#include "workers/status_page.hpp"
#include "workers/sweep.hpp"
#include "workers/template_server.hpp"
#include "workers/workspace.hpp"

#include <cstdio>

namespace xspawn::python {
namespace {

using namespace workers;

std::vector<int> release_all(std::vector<os::descriptor>& fds) {
    std::vector<int> numbers;
    numbers.reserve(fds.size());
    for (auto& fd : fds) {
        numbers.push_back(fd.release());
    }
    return numbers;
}

void bind_packets(py::module_& module) {
    module.def("packet_sockets", [] {
        auto ends = os::make_packet_sockets();
        return std::pair(ends.near.release(), ends.far.release());
    });
    module.def("shut_down", os::shut_down);
    module.attr("MOST_FDS") = os::most_fds_in_packet;
    module.def("send", [](int socket, const py::bytes& data, const std::vector<int>& fds) {
        const std::string_view bytes = data;
        return patiently([&] { return os::send_packet(socket, bytes, fds); });
    });
    module.def("receive", [](int socket) -> py::object {
        os::packet packet;
        if (!patiently([&] { return os::receive_packet(socket, packet); })) {
            return py::none();
        }
        return py::make_tuple(py::bytes(packet.data), release_all(packet.fds));
    });
    module.def("send_task", [](int socket, std::int64_t call, std::int64_t index, cell_id cell,
                               const py::bytes& data) {
        const task_header header{call, index, cell};
        const std::string_view bytes = data;
        return patiently([&] {
            return os::send_packet(socket, bytes, {},
                                   {reinterpret_cast<const char*>(&header), sizeof header});
        });
    });
    module.def("receive_task", [](int socket, const status_page* taker) -> py::object {
        task_header own;
        auto& header = taker != nullptr ? taker->held() : own;
        os::packet packet;
        if (!patiently([&] {
                return os::receive_packet(socket, packet,
                                          {reinterpret_cast<char*>(&header), sizeof header});
            })) {
            return py::none();
        }
        return py::make_tuple(header.call, header.index, header.cell, py::bytes(packet.data));
    });
}

void bind_status_page(py::module_& module) {
    py::class_<status_page>(module, "StatusPage")
        .def(py::init<int>())
        .def("work", [](status_page& self, cell_id cell) { self.set(activity::working, cell); })
        .def("mark",
             [](status_page& self, std::string_view name) {
                 using diagnose::phase;
                 self.past().mark(name == "loading"      ? phase::loading
                                  : name == "collective" ? phase::collective
                                  : name == "data"       ? phase::data
                                                         : phase::working,
                                  self.cell());
             })
        .def("count_question", [](const status_page& self) { ++self.questions(); })
        .def("is_stopping",
             [](const status_page& self) {
                 const std::int64_t at = self.stop_at();
                 return at == status_page::hold ? std::nullopt
                                                : std::optional(at > 0 && self.questions() >= at);
             })
        .def("rest",
             [](status_page& self) {
                 self.held() = {};
                 self.set(activity::idle, self.cell());
             })
        .def("leave", [](status_page& self) { self.set(activity::leaving, self.cell()); })
        .def("note_exit", [](status_page& self, int code) { self.exit_code() = code & 0xFF; })
        .def("filter_interrupts",
             [](const status_page& self, const py::str& folder) {
                 filter_interrupts(to_bytes(folder), self);
             })
        .def("is_cancelled", &status_page::is_cancelled)
        .def_property_readonly("cell", &status_page::cell)
        .def_property_readonly("was_ready", &status_page::was_ready)
        .def_property_readonly("held", [](const status_page& self) {
            return std::pair(self.held().call, self.held().index);
        });
}

class python_host final : public template_host {
public:
    explicit python_host(py::object host) : m_host(std::move(host)) {}

    bool has_module(const std::string& name) override {
        return m_host.attr("has_module")(name).cast<bool>();
    }
    std::string import_module(const std::string& name) override {
        return to_bytes(m_host.attr("import_module")(name));
    }
    std::string load_values(const std::string& snapshot) override {
        return to_bytes(m_host.attr("load_values")(to_text(snapshot)));
    }
    std::set<std::string> take_variables_read() override {
        return to_json(m_host.attr("take_variables_read")());
    }
    void discard() override { m_host.attr("discard")(); }
    void describe(template_origin& made) override {
        const auto found = to_json(m_host.attr("describe")());
        made.packages = found.at("packages").get<std::set<std::string>>();
        made.search_path = found.at("search_path").get<std::vector<std::string>>();
        for (const auto& file : found.at("files")) {
            made.files.try_emplace(file.get<std::string>(), 0);
        }
    }
    void before_fork() override { PyOS_BeforeFork(); }
    void after_fork(bool in_child) override {
        if (in_child) {
            PyOS_AfterFork_Child();
        } else {
            PyOS_AfterFork_Parent();
        }
    }

private:
    py::object m_host;
};

struct python_template {
    python_template(int socket, std::vector<std::string> command, py::object python)
        : host(std::move(python)), server(os::descriptor(socket), std::move(command), host) {}
    python_host host;
    template_server server;
};

conditions to_conditions(const py::dict& wanted) {
    const auto fields = to_json(wanted);
    return {fields.at("command"), fields.at("variables"), fields.at("search_path"),
            fields.at("varying")};
}

void bind_starting(py::module_& module) {
    py::class_<starter>(module, "Starter")
        .def(py::init<>())
        .def(
            "start",
            [](starter& self, const py::dict& wanted, int out, int err, const std::string& why_cold,
               cell_id cell, const std::string& key, const py::str& snapshot) {
                const offered_values values{key, to_bytes(snapshot)};
                const auto needs = to_conditions(wanted);
                started_worker worker;
                without_lock([&] { worker = self.start(needs, out, err, why_cold, cell, values); });
                return py::make_tuple(worker.pid, worker.socket.release(),
                                      to_text(worker.why_cold));
            })
        .def("warm",
             [](starter& self, const py::dict& wanted, const std::vector<std::string>& modules,
                double idle) {
                 const auto needs = to_conditions(wanted);
                 without_lock([&] { self.warm(needs, modules, idle); });
             })
        .def("is_worth_awaiting",
             [](starter& self, const py::dict& wanted, const std::set<std::string>& packages) {
                 const auto needs = to_conditions(wanted);
                 bool is_worth = false;
                 without_lock([&] { is_worth = self.is_worth_awaiting(needs, packages); });
                 return is_worth;
             })
        .def("keep_values", &starter::keep_values, unlocked())
        .def("release", &starter::release, unlocked())
        .def("describe", [](starter& self) {
            json state;
            without_lock([&] { state = self.describe(); });
            return from_json(state);
        });
    py::class_<python_template>(module, "Template")
        .def(py::init([](int socket, const py::list& command, py::object host) {
            return std::make_unique<python_template>(socket, to_json(command), std::move(host));
        }))
        .def("run", [](python_template& self) { return self.server.run().release(); })
        // Gives None in the worker, and in each of the worker's workers that one's socket.
        .def("fork_own",
             [](python_template& self, starter& own, const std::vector<int>& not_inherited) {
                 int pid = 0;
                 auto socket = self.server.fork_own_template(pid, not_inherited);
                 if (pid == 0) {
                     return std::optional(socket.release());
                 }
                 own.adopt(pid, std::move(socket), self.server.made());
                 return std::optional<int>();
             });
    module.attr("SESSION_VARIABLE") = session_variable;
    module.attr("STACK_SIGNAL") = os::stack_signal();
    module.attr("PROMPT_SIGNAL") = os::prompt_signal();
    module.def("remove_abandoned", workspace::remove_abandoned);
    module.def("is_read_late", [](const py::str& name) { return is_read_late(to_bytes(name)); });
    module.def("environment", [] { return from_json(os::own_environment()); });
    module.def("open_exit_signal", [](int pid) { return os::open_exit_signal(pid).release(); });
    module.def("can_adopt", os::can_adopt);
    module.def("own_threads", os::own_threads);
    module.def("own_descriptors", os::own_descriptors);
    module.def("name_thread", os::name_thread);
    module.def("file_behind", [](int fd) { return to_text(os::file_behind(os::own_pid(), fd)); });
    module.def("signal_name", os::signal_name);
    module.def("cuda_initialised", os::cuda_initialised);
    module.def("is_pinned", os::is_pinned);
    module.def("buffer_c_lines", [] { std::setvbuf(stdout, nullptr, _IOLBF, 0); });
    module.def("flush_c_streams", [] { std::fflush(nullptr); });
}

void bind_options(py::module_& module) {
    py::class_<options>(module, "Options")
        .def(py::init(
            [](const py::str& prefix) { return options(to_bytes(prefix), os::own_environment()); }))
        .def("find", &options::find);
    module.def("all_options", [] {
        py::dict found;
        for (const auto& each : all_options()) {
            found[py::str(each.name)] =
                py::make_tuple(each.form == option::kind::flag, each.meaning);
        }
        return found;
    });
    module.def("parse_option", parse_option);
    module.def("thread_variables", thread_variables);
    module.def("unknown_variables", [] { return unknown_variables(os::own_environment()); });
}

} // namespace

void bind_workers(py::module_& module) {
    bind_options(module);
    bind_packets(module);
    bind_status_page(module);
    bind_starting(module);
}

} // namespace xspawn::python
