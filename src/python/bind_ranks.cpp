// Ranks and jobs, for Python.

#include "diagnose/report.hpp"
#include "jobs/comparison.hpp"
#include "jobs/engine.hpp"
#include "jobs/follower.hpp"
#include "jobs/hosted_job.hpp"
#include "jobs/listing.hpp"
#include "os/network.hpp"
#include "python/bindings.hpp"
#include "ranks/local.hpp"
#include "ranks/placement.hpp"

namespace xspawn::python {
namespace {

using namespace jobs;
using namespace ranks;

// Shows a job's output in a cell, by way of the host's relay.
class following final : public relay::sink {
public:
    following(const job& work, relay::client relay, const json& view)
        : m_relay(relay),
          m_follower(
              work, *this,
              {{view.at("labels"), view.at("output_cap"), view.at("folder").get<std::string>()},
               std::nullopt,
               view.at("panel"),
               view.at("cell"),
               view.at("in_background"),
               view.at("progress")}) {}

    void publish(relay::cell_id cell, const std::string& type, json content) override {
        m_relay(relay::request::post, cell, relay::event::show(type, content));
    }
    void continue_cell(relay::cell_id /*earlier*/, relay::cell_id /*later*/) override {}
    json advance() { return m_follower.advance(); }

private:
    relay::client m_relay;
    follower m_follower;
};

void bind_ranks(py::module_& module) {
    module.def("jobs_folder", [] { return to_text(jobs_folder().string()); });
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
    module.def("count_gpus",
               [](const py::str& program, const py::str& python, const py::dict& variables) {
                   return count_gpus(to_bytes(program), to_bytes(python), to_json(variables));
               });
    module.attr("UNFINISHED") = diagnose::unfinished_collective;
    module.def("names_of", diagnose::names_of);
    module.def("first_cause", [](const py::list& raised) {
        auto failures = to_json(raised).get<std::vector<diagnose::failure>>();
        diagnose::sort_by_blame(failures);
        return from_json(diagnose::first_cause(failures));
    });
    py::class_<monitor>(module, "Monitor")
        .def(py::init<relay::client, relay::cell_id, relay::worker_ids, std::vector<std::string>,
                      double, bool, std::string>())
        .def("look", [](monitor& self, const std::vector<std::string>& endings,
                        bool is_over) { without_lock([&] { self.look(endings, is_over); }); })
        .def("has_still_rank", [](const monitor& self) { return self.seen.has_still_rank(); })
        .def("seconds_until_due", &monitor::seconds_until_due)
        .def("all_wait_for_peers", [](const monitor& self, double seconds) {
            return self.seen.all_wait_for_peers(seconds);
        });
    py::class_<local_attempt>(module, "LocalAttempt")
        .def(py::init<monitor&, double, double, double>(), py::keep_alive<1, 2>())
        .def("advance",
             [](local_attempt& self, const std::vector<std::pair<bool, bool>>& news) {
                 json ended;
                 without_lock([&] { ended = self.advance(news); });
                 return from_json(ended);
             })
        .def("ask_to_stop", &local_attempt::ask_to_stop)
        .def("is_stopping", &local_attempt::is_stopping)
        .def("releases", &local_attempt::releases)
        .def("patience", &local_attempt::patience);
}

py::dict add_numbers(py::dict row, const diagnose::metric_values& values) {
    for (const auto& [name, value] : values) {
        row[to_text(std::string_view(name))] =
            value.is_string() ? py::float_(diagnose::number_in(value)) : from_json(value);
    }
    return row;
}

py::object as_bytes(const std::optional<std::string>& content) {
    return content ? py::object(py::bytes(*content)) : py::none();
}

// Gives a journal's metrics as the rows of Job.metrics.
class metrics_reader {
public:
    explicit metrics_reader(const job& work)
        : m_journal((work.folder() / "journal").string()),
          m_may_restart(work.plan().max_restarts > 0 || work.plan().batch || work.plan().is_map) {}

    // The rows that are new.
    py::list read() {
        py::list rows;
        do {
            add_rows(m_journal.read(), rows);
        } while (!m_journal.is_at_end());
        return rows;
    }

    // For a journal that is in memory.
    py::list parse(const py::bytes& content) {
        py::list rows;
        add_rows(m_journal.parse(content), rows);
        return rows;
    }

private:
    void add_rows(const std::vector<entry>& entries, py::list& rows) const {
        for (const auto& each : entries) {
            const auto item = item_in(each);
            for (const auto& [time, values] : metrics_in(each)) {
                py::dict row;
                if (item) {
                    row["item"] = item->index;
                }
                row["rank"] = item ? item->rank : each.rank;
                row["time"] = time;
                add_numbers(row, values);
                if (m_may_restart && each.content.contains("attempt") && !row.contains("attempt")) {
                    row["attempt"] = attempt_in(each);
                }
                rows.append(row);
            }
        }
    }

    journal_reader m_journal;
    bool m_may_restart;
};

void bind_jobs(py::module_& module) {
    py::class_<job>(module, "JobFolder")
        .def(py::init([](const py::str& name) { return job::find(to_bytes(name)); }))
        .def_property_readonly("path",
                               [](const job& self) { return to_text(self.folder().string()); })
        .def_property_readonly("plan", [](const job& self) { return from_json(self.plan()); })
        .def_property_readonly("label",
                               [](const job& self) { return to_text(self.plan().label()); })
        .def("latest_metrics",
             [](const job& self) { return add_numbers({}, latest_metrics(self)); })
        .def("outcome", [](const job& self) { return from_json(self.state()); })
        .def("result_of",
             [](const job& self, int rank) { return to_text(self.result_of(rank).string()); })
        .def("request_stop", &job::request_stop)
        .def("asked_grace", &job::asked_grace)
        .def("ranks_here", [](const job& self) { return from_json(ranks_of(self, true)); })
        .def("stacks", [](const job& self) { return to_text(stacks_of(self)); })
        .def("timeline", [](const job& self) { return to_text(timeline_of(self)); })
        .def("remove", &job::remove);
    module.def("require_jobs", require_jobs);
    module.def("all_jobs", [] {
        std::vector<std::string> complaints;
        auto found = job::all(complaints);
        return std::pair(std::move(found), std::move(complaints));
    });
    module.def("jobs_named", [](const py::str& name) {
        std::vector<std::string> complaints;
        auto found = job::all(complaints);
        std::erase_if(found, [wanted = to_bytes(name)](const job& each) {
            return each.plan().name != wanted;
        });
        return found;
    });
    module.def("table_of_jobs",
               [](const std::vector<job>& jobs) { return from_json(table_of(jobs)); });
    module.def("plot_of_jobs", [](const std::vector<job>& jobs, const py::str& metric) {
        return from_json(plot_of(jobs, to_bytes(metric)));
    });
    py::class_<metrics_reader>(module, "MetricsReader")
        .def(py::init<const job&>())
        .def("read", &metrics_reader::read)
        .def("parse", &metrics_reader::parse);
    py::class_<hosted_job>(module, "HostedJob")
        .def(py::init(
            [](const py::dict& plan, py::handle loop, relay::cell_id cell, const py::str& parent) {
                return std::make_unique<hosted_job>(to_json(plan).get<manifest>(),
                                                    loop.cast<relay::event_loop&>(), cell,
                                                    to_bytes(parent));
            }))
        .def_property_readonly("folder", [](const hosted_job& self) { return self.folder(); })
        .def("describe", &hosted_job::describe)
        .def("describe_map",
             [](hosted_job& self, const py::str& line) { self.describe_map(to_bytes(line)); })
        .def("name_keeper",
             [](hosted_job& self, const py::str& program) { self.name_keeper(to_bytes(program)); })
        .def("begin_attempt", &hosted_job::begin_attempt)
        .def("is_handed_over", &hosted_job::is_handed_over)
        .def("keep_result",
             [](hosted_job& self, int rank, const py::bytes& data) {
                 const std::string_view bytes = data;
                 without_lock([&] { self.keep_result(rank, bytes); });
             })
        .def("catch_up", &hosted_job::catch_up)
        .def("unsaved_result",
             [](const hosted_job& self, int rank) { return as_bytes(self.unsaved_result(rank)); })
        .def("unsaved_journal",
             [](const hosted_job& self) { return as_bytes(self.unsaved_journal()); })
        .def("conclude", [](hosted_job& self, const py::dict& ended) {
            const auto given = to_json(ended).get<outcome>();
            without_lock([&] { self.conclude(given); });
        });
    py::class_<draft>(module, "JobDraft")
        .def(py::init<>())
        .def_property_readonly("path",
                               [](const draft& self) { return to_text(self.folder().string()); })
        .def("start", [](draft& self, const py::dict& plan, const py::str& program, bool detached) {
            return self.start(to_json(plan).get<manifest>(), to_bytes(program), detached);
        });
    py::class_<following>(module, "Follower")
        .def(py::init([](const job& work, relay::client relay, const py::dict& view) {
            return std::make_unique<following>(work, relay, to_json(view));
        }))
        .def("advance", [](following& self) { return from_json(self.advance()); });
}

} // namespace

void bind_ranks_and_jobs(py::module_& module) {
    bind_ranks(module);
    bind_jobs(module);
}

} // namespace xspawn::python
