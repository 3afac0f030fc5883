// What Python needs in order to judge a fork, to make one, and to find objects in one.

#include "base/digest.hpp"
#include "os/forking.hpp"
#include "os/process.hpp"
#include "python/address_set.hpp"
#include "python/bindings.hpp"
#include "python/fork_hooks.hpp"
#include "workers/compaction.hpp"
#include "workers/fork_threads.hpp"

#include <deque>
#include <unordered_set>

namespace xspawn::python {
namespace {

// By the system's number for it, Python's number for each thread that is running Python code.
std::map<int, unsigned long> python_threads() {
    std::map<int, unsigned long> found;
    for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
         thread != nullptr; thread = PyThreadState_Next(thread)) {
        found[static_cast<int>(thread->native_thread_id)] = thread->thread_id;
    }
    return found;
}

// Takes blocks of one size, and never frees them, until they have filled a whole page in a row.
// `stride` is the distance between such neighbours.
void take_scattered_blocks(void* (*allocate)(std::size_t), std::size_t size, std::size_t stride) {
    constexpr std::size_t page = 4096;
    // This ends the loop under an allocator that lays its blocks out otherwise.
    constexpr std::size_t most_bytes = std::size_t{1} << 20U;
    std::uintptr_t last = 0;
    std::size_t in_a_row = 0;
    for (std::size_t taken = 0; in_a_row < page && taken < most_bytes; taken += stride) {
        const auto block = reinterpret_cast<std::uintptr_t>(allocate(size));
        in_a_row = block == last + stride ? in_a_row + stride : 0;
        last = block;
    }
}

// Uses up the small gaps between this process's objects. A fork's new objects then lie side by
// side, where they would otherwise be scattered over hundreds of pages that each cost a fault.
void fill_gaps_in_heap() {
    // Python keeps the blocks of each of these sizes apart.
    for (std::size_t size = 16; size <= 512; size += 16) {
        take_scattered_blocks(PyObject_Malloc, size, size);
    }
    // At a large request glibc merges its freed blocks. It cuts small ones from the smallest gaps.
    PyMem_RawFree(PyMem_RawMalloc(std::size_t{32} << 10U));
    take_scattered_blocks(PyMem_RawMalloc, 24, 32);
}

// A breadth-first search along the collector's links. It runs no Python code, and it changes no
// reference count, which in a fork would copy the page.
class object_search {
public:
    explicit object_search(const std::vector<std::uintptr_t>& addresses)
        : m_wanted(addresses.begin(), addresses.end()) {}

    py::dict run(py::handle root) {
        visit(root.ptr(), this);
        while (!m_pending.empty() && m_found.size() < m_wanted.size()) {
            PyObject* object = m_pending.front();
            m_pending.pop_front();
            Py_TYPE(object)->tp_traverse(object, visit, this);
        }
        std::vector<py::object> held; // Making the dict may start a collection.
        held.reserve(m_found.size());
        for (PyObject* object : m_found) {
            held.push_back(py::reinterpret_borrow<py::object>(object));
        }
        py::dict found;
        for (const auto& object : held) {
            found[py::int_(reinterpret_cast<std::uintptr_t>(object.ptr()))] = object;
        }
        return found;
    }

private:
    static int visit(PyObject* object, void* pointer) {
        auto& self = *static_cast<object_search*>(pointer);
        if (object != nullptr && self.m_seen.insert(object)) {
            if (self.m_wanted.contains(reinterpret_cast<std::uintptr_t>(object))) {
                self.m_found.push_back(object);
            }
            if (PyObject_IS_GC(object) != 0) {
                self.m_pending.push_back(object);
            }
        }
        return 0;
    }

    std::unordered_set<std::uintptr_t> m_wanted;
    std::vector<PyObject*> m_found;
    std::deque<PyObject*> m_pending;
    address_set m_seen;
};

// By their real types, since isinstance would ask a proxy for its __class__.
py::list instances_among(const py::list& objects, const py::tuple& types) {
    py::list found;
    for (const auto& object : objects) {
        for (const auto& type : types) {
            if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) !=
                0) {
                found.append(object);
            }
        }
    }
    return found;
}

using parts = std::vector<std::pair<std::size_t, std::size_t>>; // Offsets and sizes.

parts parts_not_shared(py::handle memory) {
    parts found;
    for (const auto& part : os::parts_not_shared(buffer_view(memory).bytes())) {
        found.emplace_back(part.offset, part.size);
    }
    return found;
}

std::string digest_of_parts(py::handle memory, const parts& wanted) {
    const buffer_view view(memory);
    std::string digests;
    for (const auto& [offset, size] : wanted) {
        digests += digest(view.bytes().substr(offset, size));
    }
    return digest(digests);
}

void bind_descriptors(py::module_& module) {
    using os::open_descriptor;
    constexpr static std::array kind_names{"device",     "connection", "database",
                                           "empty file", "read file",  "written file"};
    py::class_<open_descriptor>(module, "OpenDescriptor")
        .def_readonly("fd", &open_descriptor::fd)
        .def_readonly("offset", &open_descriptor::offset)
        .def_readonly("is_writable", &open_descriptor::is_writable)
        .def_property_readonly("name",
                               [](const open_descriptor& self) { return to_text(self.name); })
        .def_property_readonly("kind",
                               [](const open_descriptor& self) {
                                   return kind_names.at(static_cast<std::size_t>(self.sort));
                               })
        .def("unshare_offset",
             [](const open_descriptor& self) { os::unshare_offset(self.fd, self.offset); });
    module.def("survey_descriptors", os::survey_descriptors);
}

void bind_threads(py::module_& module) {
    module.attr("OWN_THREAD_NAME") = workers::own_thread_name;
    module.def("python_threads", python_threads);
    module.def("foreign_threads", workers::foreign_threads);
    module.def("threads_lost_in_fork", workers::threads_lost_in_fork);
    module.def("find_computing_thread", [](const std::set<int>& threads) {
        std::optional<int> found;
        without_lock([&] { found = workers::find_computing_thread(threads); });
        return found;
    });
}

} // namespace

void bind_forks(py::module_& module) {
    bind_descriptors(module);
    bind_threads(module);
    module.def("count_forks", os::count_forks);
    module.def("start_compaction", workers::start_compaction);
    module.def("stop_compaction", workers::stop_compaction);
    module.def("parts_not_shared", parts_not_shared);
    module.def("digest_of_parts", digest_of_parts);
    module.def("find_objects", [](py::handle root, const std::vector<std::uintptr_t>& addresses) {
        return object_search(addresses).run(root);
    });
    module.def("memory_at", [](std::uintptr_t address, py::ssize_t size) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the caller has it from an array or a tensor.
        return py::memoryview::from_memory(reinterpret_cast<const void*>(address), size);
    });
    module.def("address_of_memory", [](py::handle memory) {
        return reinterpret_cast<std::uintptr_t>(buffer_view(memory).bytes().data());
    });
    module.def("fill_gaps_in_heap", fill_gaps_in_heap);
    module.def("instances_among", instances_among);
    // No other thread may run while the list exists: to hold a tuple that one is building breaks
    // it.
    module.def("all_instances", [](const py::tuple& types) {
        return instances_among(py::module_::import("gc").attr("get_objects")(), types);
    });
    module.def("kill_and_reap", [](int pid) { without_lock([&] { os::kill_and_reap(pid); }); });
    module.def("fork_orphan", [] {
        before_fork();
        int pid = -1;
        try {
            pid = os::fork_orphan();
        } catch (const std::system_error&) { // NOLINT: the caller reports the missing pid.
        }
        after_fork(pid == 0);
        return pid;
    });
    module.def("while_adopting", [](const py::function& call) {
        const os::adoption adopting;
        return call();
    });
}

} // namespace xspawn::python
