// Packets, status pages, the starter and the template server, for Python.
// Descriptors cross as plain numbers; the side that gets a new one must close it.

#include "base/options.hpp"
#include "python/bindings.hpp"
#include "python/fork_hooks.hpp"
#include "workers/interrupt_filter.hpp"
#include "workers/starter.hpp"
#include "workers/status_page.hpp"
#include "workers/sweep.hpp"
#include "workers/template_server.hpp"
#include "workers/workspace.hpp"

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
        auto ends = os::make_packet_sockets(true);
        return std::pair(ends.near.release(), ends.far.release());
    });
    module.def("shut_down", os::shut_down);
    module.def("drop_tasks", [](int socket) { os::drop_waiting(socket, sizeof(task_header)); });
    // False once the other end has gone.
    module.def("skip_bytes", [](int socket) {
        bool is_open = false;
        without_lock([&] {
            std::string dropped;
            do {
                os::wait_readable(socket, os::forever);
                is_open = os::read_available(socket, dropped);
            } while (is_open && dropped.empty());
        });
        return is_open;
    });
    module.def("await_readable", [](int socket, int milliseconds) {
        bool is_readable = false;
        without_lock([&] {
            is_readable = os::wait_readable(socket, std::chrono::milliseconds(milliseconds));
        });
        return is_readable;
    });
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
                 self.position() = 0;
                 self.set(activity::idle, self.cell());
             })
        .def("hold", [](status_page& self, std::int64_t call) { self.held().call = call; })
        .def("leave", [](status_page& self) { self.set(activity::leaving, self.cell()); })
        .def("note_exit", [](status_page& self, int code) { self.exit_code() = code & 0xFF; })
        .def("filter_interrupts",
             [](const status_page& self, const py::str& folder) {
                 filter_interrupts(to_bytes(folder), self);
             })
        .def("is_cancelled", &status_page::is_cancelled)
        .def_property_readonly("cell", &status_page::cell)
        .def_property_readonly("position",
                               [](const status_page& self) { return self.position().load(); })
        .def_property_readonly("is_winding_down",
                               [](const status_page& self) { return self.stop_at() != 0; })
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
    void before_fork() override { python::before_fork(); }
    void after_fork(bool in_child) override { python::after_fork(in_child); }

private:
    py::object m_host;
};

struct python_template {
    python_template(int socket, py::object python)
        : host(std::move(python)), server(os::descriptor(socket), host) {}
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
        .def(py::init(&starter::make))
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
        .def("begin_fork",
             [](starter& self, const py::dict& wanted) {
                 const auto needs = to_conditions(wanted);
                 without_lock([&] { self.begin_fork(needs); });
             })
        .def("call_off_forks", &starter::call_off_forks, unlocked())
        .def("warm",
             [](starter& self, const py::dict& wanted, const std::vector<std::string>& modules,
                double idle, std::size_t bytes) {
                 const auto needs = to_conditions(wanted);
                 without_lock([&] { self.warm(needs, modules, {idle, bytes}); });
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
        .def(py::init<int, py::object>())
        .def("run", [](python_template& self) { return self.server.run().release(); })
        // Gives None in the worker, and in each of the worker's workers that one's socket.
        .def("fork_own",
             [](python_template& self, starter& own, const std::vector<int>& not_inherited) {
                 int pid = 0;
                 auto socket = self.server.fork_own_template(pid, not_inherited);
                 if (pid == 0) {
                     return std::optional(socket.release());
                 }
                 own.adopt(std::make_unique<warm_template>(pid, std::move(socket),
                                                           self.server.take_made()));
                 return std::optional<int>();
             });
    module.attr("SESSION_VARIABLE") = session_variable;
    module.def("try_out", [](const py::str& guardian) { workspace::try_out(to_bytes(guardian)); });
    module.def("remove_abandoned", workspace::remove_abandoned);
    module.def("is_read_late", [](const py::str& name) { return is_read_late(to_bytes(name)); });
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
