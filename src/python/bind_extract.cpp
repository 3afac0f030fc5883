// Cells, the reach graph, extracted modules and the value store, for Python.

#include "base/digest.hpp"
#include "base/text.hpp"
#include "extract/graph.hpp"
#include "extract/mentions.hpp"
#include "extract/module.hpp"
#include "extract/notebook_text.hpp"
#include "extract/store.hpp"
#include "os/mapping.hpp"
#include "os/survey.hpp"
#include "python/bindings.hpp"

#include <pybind11/stl/filesystem.h>

#include <algorithm>
#include <list>
#include <map>
#include <span>

namespace xspawn::python {
namespace {

using namespace extract;
using place = std::pair<std::string, int>;

// By the name of an operation. Those that stand for nothing have no kind.
const std::map<std::string, std::optional<instruction::kind>>& kinds_of_operations() {
    using enum instruction::kind;
    static const std::map<std::string, std::optional<instruction::kind>> kinds{
        {"LOAD_GLOBAL", global},
        {"STORE_GLOBAL", global},
        {"DELETE_GLOBAL", global},
        {"LOAD_NAME", global},
        {"LOAD_FROM_DICT_OR_GLOBALS", global},
        {"LOAD_ATTR", attribute},
        {"LOAD_METHOD", attribute},
        {"IMPORT_NAME", imported},
        {"LOAD_CONST", constant},
        {"LOAD_SMALL_INT", constant},
        {"STORE_SUBSCR", store_item},
        {"CALL", call},
        {"CALL_KW", call},
        {"KW_NAMES", call},
        {"PRECALL", call},
        {"EXTENDED_ARG", std::nullopt},
        {"NOP", std::nullopt},
        {"PUSH_NULL", std::nullopt}};
    return kinds;
}

// The strings in a constant, which may be a tuple or set of them.
std::string strings_in(py::handle constant) {
    std::string text;
    if (py::isinstance<py::str>(constant)) {
        text = to_bytes(constant);
    } else if (PyTuple_Check(constant.ptr()) || PyFrozenSet_Check(constant.ptr())) {
        for (const auto& item : constant) {
            text += strings_in(item) + " ";
        }
    }
    return text;
}

void scan_code(py::handle code, mentions& found) {
    const auto& kinds = kinds_of_operations();
    std::vector<instruction> program;
    for (const auto& step : py::module_::import("dis").attr("get_instructions")(code)) {
        const auto known = kinds.find(step.attr("opname").cast<std::string>());
        if (known == kinds.end()) {
            program.emplace_back();
        } else if (const auto sort = known->second) {
            program.push_back({*sort, strings_in(step.attr("argval"))});
        }
    }
    scan(program, found);
    for (const auto& constant : code.attr("co_consts")) {
        if (PyCode_Check(constant.ptr())) {
            scan_code(constant, found);
        }
    }
}

// Returns the module's folder, and for each place how far its lines moved, or None if it is not in
// a cell.
py::tuple write_extract(const cell_history& cells, const std::vector<place>& places,
                        const std::filesystem::path& root,
                        const std::map<std::string, py::object>& files) {
    std::vector<std::optional<excerpt>> found;
    std::set<excerpt> excerpts;
    for (const auto& [file, line] : places) {
        if (const auto piece = found.emplace_back(cells.find(file, line))) {
            excerpts.insert(*piece);
        }
    }
    const auto text = compose_module(cells, excerpts);
    std::vector<std::optional<int>> shifts;
    shifts.reserve(found.size());
    for (const auto& piece : found) {
        shifts.push_back(piece ? std::optional(text.shifts.at(*piece)) : std::nullopt);
    }
    std::list<buffer_view> views;
    std::map<std::string, std::string_view> contents;
    for (const auto& [name, content] : files) {
        contents[name] = views.emplace_back(content).bytes();
    }
    return py::make_tuple(write_module(root, text, contents), shifts);
}

void bind_code(py::module_& module) {
    py::class_<cell_history>(module, "CellHistory")
        .def(py::init<>())
        .def("add",
             [](cell_history& self, const std::string& file, std::string label,
                const py::str& source, const std::vector<std::pair<int, int>>& statements,
                int lines_above) {
                 cell entry{std::move(label), split_lines(to_bytes(source)), {}, lines_above};
                 for (const auto& [first, last] : statements) {
                     if (first >= 1 && std::cmp_less_equal(last, entry.lines.size())) {
                         entry.statements.push_back({first, last});
                     }
                 }
                 self.add(file, std::move(entry));
             })
        .def("label",
             [](const cell_history& self, const std::string& file, int line) {
                 const auto piece = self.find(file, line);
                 return piece ? self.at(piece->cell).label : "";
             })
        .def("write_module", write_extract);
    py::class_<mentions>(module, "Mentions")
        .def(py::init([](const py::object& code) {
            mentions found;
            scan_code(code, found);
            return found;
        }))
        .def_readonly("globals", &mentions::globals)
        .def_readonly("attributes", &mentions::attributes)
        .def_property_readonly("words", [](const mentions& self) { return from_json(self.words); })
        .def_readonly("imports", &mentions::imports)
        .def_property_readonly("variables",
                               [](const mentions& self) { return from_json(self.variables); })
        .def_readonly("any_global", &mentions::any_global)
        .def_readonly("computed_query", &mentions::computed_query);
    py::class_<reach_graph>(module, "ReachGraph")
        .def(py::init<>())
        .def("add", &reach_graph::add)
        .def("link", &reach_graph::link)
        .def("next", &reach_graph::next)
        .def("load_order", &reach_graph::load_order)
        .def("chain", &reach_graph::chain);
    module.def("without_outputs",
               [](const py::bytes& text) { return py::bytes(extract::without_outputs(text)); });
    module.def("identifiers_in",
               [](const py::str& text) { return from_json(identifiers_in(to_bytes(text))); });
    module.def("line_runs", [](const std::filesystem::path& source) {
        py::list runs;
        for (const auto& run : line_map::beside(source).runs) {
            runs.append(py::make_tuple(run.line, run.count, run.cell, run.cell_line));
        }
        return runs;
    });
    module.def("name_cell_files", [](const py::str& text, const py::function& label_of) {
        return to_text(name_cell_files(to_bytes(text), [&](const std::string& file, int line) {
            return to_bytes(label_of(to_text(file), line));
        }));
    });
    module.def("name_cells", [](const py::str& text, const py::str& folder) {
        return to_text(name_cells(to_bytes(text), to_bytes(folder)));
    });
    module.attr("SOURCE_FILE") = source_file_name;
}

// Whether a value is a few numbers and strings in lists and tuples, which any pickler treats alike.
bool is_plain(PyObject* value, int& budget) {
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        const std::span items(PySequence_Fast_ITEMS(value),
                              static_cast<std::size_t>(Py_SIZE(value)));
        return std::ranges::all_of(items, [&](PyObject* item) {
            --budget;
            return budget > 0 && is_plain(item, budget);
        });
    }
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
           PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) || PyBytes_CheckExact(value);
}

py::object shared_regions() {
    auto regions = nlohmann::json::array();
    for (const auto& each : os::shared_regions()) {
        regions.push_back({{"start", each.start},
                           {"end", each.end},
                           {"offset", each.offset},
                           {"writable", each.writable},
                           {"path", each.path},
                           {"fd", each.fd}});
    }
    return from_json(regions);
}

void bind_values(py::module_& module) {
    module.def("shared_regions", shared_regions);
    module.def("is_plain", [](py::handle value) {
        int budget = 256;
        return is_plain(value.ptr(), budget);
    });
    module.def("digest", [](const py::object& data) { return digest(buffer_view(data).bytes()); });
    module.def("sample_digest",
               [](const py::object& data) { return sample_digest(buffer_view(data).bytes()); });
    py::class_<stored_value, std::shared_ptr<stored_value>>(module, "StoredValue")
        .def_property_readonly("path",
                               [](const stored_value& self) { return to_text(self.path()); })
        .def_property_readonly("digest", &stored_value::digest);
    py::class_<value_store>(module, "ValueStore")
        .def(py::init<std::vector<std::filesystem::path>>())
        .def("mend", &value_store::mend)
        // The GIL stays held, so that no thread changes the value between digest and copy.
        .def(
            "put",
            [](value_store& self, const py::object& data, std::size_t limit) {
                return self.put(buffer_view(data).bytes(), limit);
            },
            py::arg("data"), py::arg("limit") = 0);
    py::class_<os::mapping>(module, "Mapping", py::buffer_protocol())
        .def(py::init([](const std::filesystem::path& path) {
            return std::make_unique<os::mapping>(path.string());
        }))
        .def_buffer([](const os::mapping& self) {
            return py::buffer_info(reinterpret_cast<unsigned char*>(self.bytes().data()),
                                   static_cast<py::ssize_t>(self.bytes().size()));
        });
}

} // namespace

void bind_extract(py::module_& module) {
    bind_code(module);
    bind_values(module);
}

} // namespace xspawn::python
