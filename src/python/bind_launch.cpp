// Ranks and jobs, for Python.

#include "diagnose/report.hpp"
#include "launch/engine.hpp"
#include "launch/follower.hpp"
#include "launch/placement.hpp"
#include "launch/watch.hpp"
#include "os/network.hpp"
#include "python/bindings.hpp"
#include "supervise/link.hpp"

namespace xspawn::python {
namespace {

using namespace launch;

// Shows a job's output in a cell, by way of the session's relay.
class following final : public relay::sink {
public:
    following(const job& work, int link, const json& view)
        : m_link(link),
          m_follower(
              work, *this,
              {{view.at("labels"), view.at("output_cap"), view.at("folder").get<std::string>()},
               std::nullopt,
               view.at("panel"),
               view.at("cell")}) {}

    void publish(relay::cell_id cell, const std::string& type, json content) override {
        supervise::tell(m_link, {{"op", "event"},
                                 {"event", "show"},
                                 {"cell", cell},
                                 {"type", type},
                                 {"content", std::move(content)}});
    }
    void continue_cell(relay::cell_id /*earlier*/, relay::cell_id /*later*/) override {}
    json advance() { return m_follower.advance(); }

private:
    int m_link;
    follower m_follower;
};

void bind_ranks(py::module_& module) {
    module.def("listen_on_loopback", [] {
        auto found = os::listen_on(os::loopback);
        return std::pair(found.socket.release(), found.port);
    });
    module.def("rank_variables", [](int rank, int world, int port, const std::string& run_id,
                                    int attempt, int max_restarts, const py::dict& inherited) {
        const std::vector<std::string> hosts(static_cast<std::size_t>(world));
        return rank_variables({hosts, os::loopback, port, run_id, attempt, max_restarts}, rank,
                              to_json(inherited));
    });
    module.def("count_gpus", [](const py::str& program, const py::dict& variables) {
        return count_gpus(to_bytes(program), to_json(variables));
    });
    module.def("note_on_returned", note_on_returned);
    module.def("names_of", diagnose::names_of);
    module.def("first_cause", [](const py::list& records) {
        auto failures = to_json(records).get<std::vector<diagnose::failure>>();
        diagnose::sort_by_blame(failures);
        return from_json(diagnose::verdict(failures));
    });
    py::class_<rank_watch>(module, "RankWatch")
        .def(py::init<double>())
        .def("observe", [](rank_watch& self, const py::list& rows,
                           double now) { return to_text(self.observe(to_json(rows), now)); })
        .def("insists", &rank_watch::insists)
        .def("all_wait_for_peers", &rank_watch::all_wait_for_peers)
        .def("panel", [](const rank_watch& self, bool is_over) {
            return from_json(panel(self.summary(), is_over));
        });
}

void bind_jobs(py::module_& module) {
    py::class_<job>(module, "JobFolder")
        .def(py::init([](const py::str& name) { return job::find(to_bytes(name)); }))
        .def_property_readonly("path",
                               [](const job& self) { return to_text(self.folder().string()); })
        .def_property_readonly("plan", [](const job& self) { return from_json(self.plan()); })
        .def("outcome", [](const job& self) { return from_json(self.state()); })
        .def("result_of",
             [](const job& self, int rank) { return to_text(self.result_of(rank).string()); })
        .def("request_stop", &job::request_stop)
        .def("remove", &job::remove);
    py::class_<draft>(module, "JobDraft")
        .def(py::init<>())
        .def_property_readonly("path",
                               [](const draft& self) { return to_text(self.folder().string()); })
        .def("start", [](draft& self, const py::dict& plan, const py::str& program, bool detached) {
            return self.start(to_json(plan).get<manifest>(), to_bytes(program), detached);
        });
    py::class_<following>(module, "Follower")
        .def(py::init([](const job& work, int link, const py::dict& view) {
            return std::make_unique<following>(work, link, to_json(view));
        }))
        .def("advance", [](following& self) { return from_json(self.advance()); });
}

} // namespace

void bind_launch(py::module_& module) {
    bind_ranks(module);
    bind_jobs(module);
}

} // namespace xspawn::python
