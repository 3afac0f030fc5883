#include "python/plain_walk.hpp"

#include "os/cores.hpp"
#include "os/process.hpp"
#include "os/signals.hpp"
#include "os/survey.hpp"
#include "workers/fork_threads.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <thread>

namespace xspawn::python {
namespace {

constexpr std::size_t items_in_part = 8192;
constexpr std::size_t fewest_parts = 4;
constexpr int most_threads = 8;
constexpr std::size_t parts_for_a_helper =
    8; // For fewer, a thread takes longer to start than it saves.
// This walk does not remember what it has met. The limits end it in a cycle, and where the items
// share something large.
constexpr int deepest_nest = 8;
constexpr std::size_t most_objects_in_part = 100 * items_in_part;

class part_walk {
public:
    std::optional<std::uint64_t> run(std::span<PyObject* const> items) {
        if (!see_all(items, 0)) {
            return std::nullopt;
        }
        return mixed(mixed(m_hash, 0), m_hash_of_types);
    }

private:
    void mix(std::uint64_t word) { m_hash = mixed(m_hash, word); }

    bool see_all(std::span<PyObject* const> items, int depth) {
        for (std::size_t at = 0; at < items.size(); ++at) {
            prefetch_after(items, at);
            if (!see(items[at], depth)) {
                return false;
            }
        }
        return true;
    }

    bool see(PyObject* object, int depth) {
        PyTypeObject* type = Py_TYPE(object);
        m_hash_of_types = mixed(m_hash_of_types, reinterpret_cast<std::uintptr_t>(type));
        if (type == &PyUnicode_Type && PyUnicode_IS_COMPACT(object)) {
            // Python stores the hash in the string. Two threads that do so write the same word.
            const Py_hash_t stored = reinterpret_cast<PyASCIIObject*>(object)->hash;
            mix(stored != -1 ? stored : type->tp_hash(object));
        } else if (type == &PyFloat_Type) {
            mix(std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(object)));
        } else if (type == &PyLong_Type) {
            int overflow = 0;
            mix(PyLong_AsLongLongAndOverflow(object, &overflow));
            return overflow == 0;
        } else {
            mix(reinterpret_cast<std::uintptr_t>(object));
            return object == Py_None || type == &PyBool_Type || enter(object, depth + 1);
        }
        return true;
    }

    bool enter(PyObject* object, int depth) {
        const bool is_dict = PyDict_CheckExact(object);
        if (!is_dict && !PyList_CheckExact(object) && !PyTuple_CheckExact(object)) {
            return false;
        }
        const auto size =
            static_cast<std::size_t>(is_dict ? PyDict_GET_SIZE(object) : Py_SIZE(object));
        mix(size);
        m_objects += size;
        if (depth > deepest_nest || m_objects > most_objects_in_part) {
            return false;
        }
        if (!is_dict) {
            return see_all({PySequence_Fast_ITEMS(object), size}, depth);
        }
        PyObject* key = nullptr;
        PyObject* value = nullptr;
        Py_ssize_t at = 0;
        for (std::size_t left = size; left > 0; --left) {
            PyDict_Next(object, &at, &key, &value);
            if (!see(key, depth) || !see(value, depth)) {
                return false;
            }
        }
        return true;
    }

    std::uint64_t m_hash = 0;
    std::uint64_t m_hash_of_types = 0;
    std::size_t m_objects = 0;
};

// Runs the work in this thread and in as many others as its parts are worth, and waits for all.
template <class Work>
void run_on_all_cores(std::size_t parts, const Work& work) {
    const int wanted =
        static_cast<int>(std::min<std::size_t>(parts / parts_for_a_helper, most_threads - 1));
    std::vector<std::thread> helpers;
    helpers.reserve(most_threads);
    try {
        const os::signals_blocked blocked;
        for (int left = wanted > 0 ? std::min(os::usable_cores() - 1, wanted) : 0; left > 0;
             --left) {
            helpers.emplace_back([&work] {
                os::name_thread(os::own_thread_id(), workers::own_thread_name);
                work();
            });
        }
    } catch (const std::system_error&) { // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
    work();
    for (std::thread& helper : helpers) {
        helper.join();
    }
}

} // namespace

std::optional<std::uint64_t> hash_plain_items(std::span<PyObject* const> items) {
    const std::size_t count = (items.size() + items_in_part - 1) / items_in_part;
    if (count < fewest_parts || !part_walk().run(items.first(1))) {
        return std::nullopt;
    }
    std::vector<std::uint64_t> hashes(count);
    std::atomic<std::size_t> next = 0;
    std::atomic<bool> is_plain = true;
    run_on_all_cores(count, [&] {
        for (std::size_t part = next++; part < count && is_plain; part = next++) {
            const auto rest = items.subspan(part * items_in_part);
            if (const auto hash =
                    part_walk().run(rest.first(std::min(rest.size(), items_in_part)))) {
                hashes[part] = *hash;
            } else {
                is_plain = false;
            }
        }
    });
    if (!is_plain) {
        return std::nullopt;
    }
    return std::accumulate(hashes.begin(), hashes.end(), std::uint64_t{0}, mixed);
}

} // namespace xspawn::python
