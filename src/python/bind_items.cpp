// The loops that touch each item of a map: packing, running, and loading the results.

#include "base/time.hpp"
#include "jobs/item_keys.hpp"
#include "jobs/map_report.hpp"
#include "jobs/tray.hpp"
#include "python/item_values.hpp"
#include "workers/status_page.hpp"

#include <cstring>

namespace xspawn::python {
namespace {

using namespace jobs;
using indexes = std::vector<std::int64_t>;

constexpr std::size_t largest_chunk = std::size_t{1} << 20U;

py::bytes as_bytes(std::string_view data) {
    return {data.data(), data.size()};
}

py::object checked(PyObject* result) {
    if (result == nullptr) {
        throw py::error_already_set();
    }
    return py::reinterpret_steal<py::object>(result);
}

// Returns a null object at the iterator's end.
py::object next_of(py::handle iterator) {
    PyObject* item = PyIter_Next(iterator.ptr());
    if (item == nullptr && PyErr_Occurred() != nullptr) {
        throw py::error_already_set();
    }
    return py::reinterpret_steal<py::object>(item);
}

// Turns items into records. `dump` and `identify` get the index and the item, if it is not plain.
// `identify` is None for a map without a name, whose items have no keys.
class item_packer {
public:
    item_packer(py::object dump, py::object identify)
        : m_dump(std::move(dump)), m_identify(std::move(identify)) {}

    void add_keys(const py::iterable& items) {
        for (const auto item : items) {
            add_key(item);
        }
    }

    // The two iterators go in step. It may stop short of their end, to keep the chunk small.
    std::unique_ptr<record_batch> pack(const py::iterator& items,
                                       const py::iterator& their_indexes) {
        std::string records;
        while (const auto item = next_of(items)) {
            append(records, PyLong_AsLongLong(next_of(their_indexes).ptr()), item);
            if (records.size() >= largest_chunk) {
                break;
            }
        }
        return std::make_unique<record_batch>(std::move(records));
    }

    // Each item is packed before the next is read, since a generator may give one object again.
    // What has been read is returned even if the iterator then raises, so it comes with the error.
    py::tuple pack_next(const py::object& iterator, std::int64_t first, std::int64_t most,
                        double seconds) {
        std::string records;
        py::object error = py::none();
        const double deadline = steady_time() + seconds;
        try {
            for (auto index = first; index < first + most; ++index) {
                const auto item = next_of(iterator);
                if (!item) {
                    PyErr_SetNone(PyExc_StopIteration);
                    throw py::error_already_set();
                }
                if (!m_identify.is_none()) {
                    add_key(item);
                }
                append(records, index, item);
                if (records.size() >= largest_chunk || steady_time() >= deadline) {
                    break;
                }
            }
        } catch (const py::error_already_set& raised) {
            error = exception_in(raised);
        }
        return py::make_tuple(std::make_unique<record_batch>(std::move(records)), error);
    }

    static py::object exception_in(const py::error_already_set& raised) {
        if (raised.trace()) {
            PyException_SetTraceback(raised.value().ptr(), raised.trace().ptr());
        }
        return raised.value();
    }

    const std::vector<item_key>& keys() const { return m_keys.by_index; }
    void set_keys(std::vector<item_key> given) { m_keys.by_index = std::move(given); }

private:
    void add_key(py::handle item) {
        if (!identify_plain(item, m_payload)) {
            m_payload = m_identify(keys().size(), item).cast<std::string>();
        }
        m_keys.add(m_payload);
    }

    void append(std::string& records, std::int64_t index, py::handle item) {
        if (!pack_plain(item, m_payload)) {
            m_payload = m_dump(index, item).cast<std::string>();
        }
        const auto at = static_cast<std::size_t>(index);
        append_record(records, {index, at < keys().size() ? keys()[at] : item_key{}, m_payload});
    }

    py::object m_dump;
    py::object m_identify;
    std::string m_payload;
    item_keys m_keys;
};

// Runs chunks in a worker. `load` and `dump` convert what is not plain. `fail` makes the payload
// for an exception, or raises to end the chunk.
struct item_runner {
    // Returns the last record if the tray had no room for it, and otherwise nothing.
    py::bytes run(tray& into, const py::bytes& chunk, const workers::status_page& status) {
        std::string payload;
        for (const auto& each : split_records(chunk)) {
            if (is_retiring || !into.begin_item()) {
                break;
            }
            const std::int64_t questions = status.questions();
            call(each, payload);
            // An item that has been told to stop may have returned early.
            const bool is_whole = status.stop_at() == 0 || status.questions() == questions;
            const item_record ended{each.index, is_whole ? each.key : item_key{}, payload};
            if (!into.add(ended)) {
                std::string record;
                append_record(record, ended);
                return record;
            }
        }
        return {};
    }

    void call(const item_record& given, std::string& payload) {
        index = given.index;
        try {
            const auto plain = unpack_plain(given.payload);
            item = plain ? plain : load(as_bytes(given.payload));
            const auto result = checked(PyObject_CallOneArg(function.ptr(), item.ptr()));
            if (!pack_plain(result, payload)) {
                payload = dump(result).cast<std::string>();
            }
        } catch (const py::error_already_set& raised) {
            payload = fail(item_packer::exception_in(raised)).cast<std::string>();
        }
        item = py::none();
    }

    py::object function;
    py::object load;
    py::object dump;
    py::object fail;
    // These are for the item that is running.
    std::int64_t index = -1;
    py::object item = py::none();
    bool is_retiring = false; // Once this is set, no further item begins.
};

// As `results.extend(map(function, items))`, or starmap, for a chunk of a library's own map. The
// status page shows how far it has got.
void map_into(const py::list& results, const py::object& function, const py::object& items,
              bool spreads, const workers::status_page& status) {
    std::int64_t ended = 0;
    while (auto item = next_of(items)) {
        if (spreads && !PyTuple_CheckExact(item.ptr())) {
            item = checked(PySequence_Tuple(item.ptr()));
        }
        const auto result = checked(spreads ? PyObject_Call(function.ptr(), item.ptr(), nullptr)
                                            : PyObject_CallOneArg(function.ptr(), item.ptr()));
        if (PyList_Append(results.ptr(), result.ptr()) != 0) {
            throw py::error_already_set();
        }
        status.position().store(++ended, std::memory_order_relaxed);
    }
}

std::unique_ptr<record_batch> select(const record_batch& batch, const indexes& positions) {
    std::string records;
    for (const auto at : positions) {
        append_record(records, batch.records().at(static_cast<std::size_t>(at)));
    }
    return std::make_unique<record_batch>(std::move(records));
}

void bind_batch(py::module_& module) {
    py::class_<record_batch>(module, "RecordBatch")
        .def(py::init([](const py::bytes& data) { return std::make_unique<record_batch>(data); }))
        .def("__len__", [](const record_batch& self) { return self.records().size(); })
        .def("__bytes__", [](const record_batch& self) { return as_bytes(self.bytes()); })
        .def_property_readonly("size", [](const record_batch& self) { return self.bytes().size(); })
        .def("select", select)
        .def("index",
             [](const record_batch& self, std::size_t at) { return self.records().at(at).index; })
        .def("payload", [](const record_batch& self,
                           std::size_t at) { return as_bytes(self.records().at(at).payload); })
        .def("failures", [](const record_batch& self) {
            indexes positions;
            for (std::int64_t at = 0; const auto& each : self.records()) {
                if (is_failure(each.payload)) {
                    positions.push_back(at);
                }
                ++at;
            }
            return positions;
        });
    module.def("make_record", [](std::int64_t index, const py::bytes& payload) {
        std::string record;
        append_record(record, {index, {}, payload});
        return as_bytes(record);
    });
    module.def("unpack_plain", [](const py::bytes& payload) {
        auto value = unpack_plain(payload);
        return value ? value : throw py::value_error("the payload is not plain");
    });
    module.def("file_stamp", [](const py::bytes& path) { return file_stamp(path); });
}

void bind_packing(py::module_& module) {
    py::class_<item_packer>(module, "ItemPacker")
        .def(py::init<py::object, py::object>())
        .def("add_keys", &item_packer::add_keys)
        .def("pack", &item_packer::pack)
        .def("pack_next", &item_packer::pack_next)
        .def_property_readonly("count", [](const item_packer& self) { return self.keys().size(); })
        .def_property(
            "keys",
            [](const item_packer& self) {
                return py::bytes(reinterpret_cast<const char*>(self.keys().data()),
                                 self.keys().size() * sizeof(item_key));
            },
            [](item_packer& self, const py::bytes& given) {
                const std::string_view bytes = given;
                std::vector<item_key> keys(bytes.size() / sizeof(item_key));
                bytes.copy(reinterpret_cast<char*>(keys.data()), keys.size() * sizeof(item_key));
                self.set_keys(std::move(keys));
            });
    py::class_<item_runner>(module, "ItemRunner")
        .def(py::init<py::object, py::object, py::object, py::object>())
        .def("run", &item_runner::run)
        .def_readwrite("is_retiring", &item_runner::is_retiring)
        .def_readonly("index", &item_runner::index)
        .def_readonly("item", &item_runner::item);
    module.def("map_into", map_into);
}

// Returns the indexes from `first` on that have no usable result from an earlier map, and lists the
// others as reused. `is_usable` gets the index and the payload of each result that is not plain.
indexes reuse(const item_table& table, item_writer& writer, const item_packer& packer,
              std::size_t first, const py::object& is_usable) {
    constexpr char mark = static_cast<char>(payload_kind::reused);
    indexes missing;
    std::string listed;
    for (auto at = first; at < packer.keys().size(); ++at) {
        const auto index = static_cast<std::int64_t>(at);
        const auto* earlier = table.find_earlier(packer.keys()[at]);
        if (earlier != nullptr &&
            (!earlier->payload.starts_with(static_cast<char>(payload_kind::pickled)) ||
             is_usable(index, as_bytes(earlier->payload)).cast<bool>())) {
            append_record(listed, {index, packer.keys()[at], {&mark, 1}});
        } else {
            missing.push_back(index);
        }
    }
    writer.add_to_list(listed);
    return missing;
}

// By index, each result, or `absent`. `load` gets the index and the payload of one that is not
// plain.
py::list load_results(const item_table& table, const py::object& load, const py::object& absent) {
    py::list results(table.payloads().size());
    for (std::size_t at = 0; at < table.payloads().size(); ++at) {
        const auto payload = table.payloads()[at];
        auto value = is_result(payload) ? unpack_plain(payload) : absent;
        results[at] = value ? value : load(at, as_bytes(payload));
    }
    return results;
}

void bind_table(py::module_& module) {
    py::class_<item_table>(module, "ItemTable")
        .def(py::init(
            [](const py::str& folder) { return std::make_unique<item_table>(to_bytes(folder)); }))
        .def(py::init([](const item_writer& writer) {
            return std::make_unique<item_table>(writer.job_folder(), writer.unsaved());
        }))
        .def_property_readonly("has_total",
                               [](const item_table& self) { return self.total().has_value(); })
        .def("reuse", reuse)
        .def("results", load_results)
        .def("origin",
             [](const item_table& self, const item_packer& packer, std::size_t index) {
                 const auto* found = self.find_earlier(packer.keys().at(index));
                 return found != nullptr ? std::optional(std::pair(*found->job, found->index))
                                         : std::nullopt;
             })
        .def("endings",
             [](const item_table& self) {
                 std::string kinds;
                 for (const auto payload : self.payloads()) {
                     kinds += payload.empty() ? ' ' : payload.front();
                 }
                 return kinds;
             })
        .def("payload", [](const item_table& self,
                           std::size_t index) { return as_bytes(self.payloads().at(index)); })
        .def("params",
             [](const item_table& self) {
                 py::dict found;
                 for (const auto& [index, payload] : self.params()) {
                     found[py::int_(index)] = as_bytes(payload);
                 }
                 return found;
             })
        .def("conclude", [](const item_table& self, const py::dict& ended) {
            return from_json(conclude_map(self, to_json(ended).get<ranks::outcome>()));
        });
}

} // namespace

void bind_items(py::module_& module) {
    bind_batch(module);
    bind_packing(module);
    bind_table(module);
}

} // namespace xspawn::python
