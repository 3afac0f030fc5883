// The fingerprint's short cut through a long list of plain data, such as a million records.
//
// Such a walk waits for memory most of the time, so several threads share it. They run no Python
// code and change no reference count. The caller holds the GIL throughout, so nothing changes.
#pragma once

#include "python/bindings.hpp"

#include <bit>
#include <span>

namespace xspawn::python {

// Hashes the items' content, and the addresses of the containers in them. There is no hash for a
// short list, or unless all items are small nests of exact dicts, lists, tuples, strings, numbers
// and None. Whether there is one depends only on the content.
std::optional<std::uint64_t> hash_plain_items(std::span<PyObject* const> items);

inline std::uint64_t mixed(std::uint64_t hash, std::uint64_t word) {
    return std::rotl((hash ^ word) * 0x9E3779B97F4A7C15ULL, 29) + 1;
}

// Fetches the items that come a little after this one. A dict's entries are fetched after the dict.
inline void prefetch_after(std::span<PyObject* const> items, std::size_t at) {
    constexpr std::size_t stage = 8;
    if (at + (2 * stage) < items.size()) {
        __builtin_prefetch(items[at + (2 * stage)]);
        if (PyObject* nearer = items[at + stage]; PyDict_CheckExact(nearer)) {
            const auto* keys =
                reinterpret_cast<char*>(reinterpret_cast<PyDictObject*>(nearer)->ma_keys);
            __builtin_prefetch(keys);
            __builtin_prefetch(keys + 64);
        }
    }
}

} // namespace xspawn::python
