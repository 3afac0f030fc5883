// The files in which a map keeps a record for each item. They are only ever appended to.
//
// Version 1 begins with the 16 bytes "xspawn items 1\n\0". Each record then has five
// little-endian numbers of 8 bytes, and a payload:
//
//   check   XXH3 (64 bits) of all the rest of the record
//   size    of the payload, which is at least 1
//   index   the item's position in the map that wrote the record
//   key     two numbers that stand for the item in any process, or zeros if it is not to be reused
//
// The payload's first byte is its `payload_kind`. A record counts only if it is whole and its check
// holds, so a file that was cut at any byte still opens, and loses only the record that was cut.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace xspawn::jobs {

constexpr std::string_view item_log_header{"xspawn items 1\n\0", 16};

enum class payload_kind : char {
    integer = 'i', // 8 bytes follow.
    real = 'f',    // 8 bytes follow.
    plain = 'm',   // Numbers and text in lists, tuples and dicts, as Python's marshal writes them.
    pickled = '+', // See xspawn/_ranks/results.py.
    failure = '!', // The JSON of an `item_failure`, a NUL, and the exception as results.py has it.
    params = 'p',  // The item's parameters; see xspawn/_ranks/parameters.py.
    reused = 'r',  // Nothing follows. An earlier map's log has the result, under the same key.
    total = 't',   // Nothing follows. The index is the number of the map's items.
    uses = 'u',    // Never stored as a record; see item_dealer::keep.
};

struct item_key {
    std::uint64_t high = 0;
    std::uint64_t low = 0;

    static item_key of(std::string_view bytes);
    bool is_reusable() const { return high != 0 || low != 0; }
    auto operator<=>(const item_key&) const = default;

    struct hash {
        std::size_t operator()(const item_key& key) const { return key.low; }
    };
};

// It points into the bytes that it was read from.
struct item_record {
    std::int64_t index = 0;
    item_key key;
    std::string_view payload;

    payload_kind kind() const { return static_cast<payload_kind>(payload.front()); }
    // How many bytes it takes when it is written.
    std::size_t size() const;
};

// `to` must have room for the record's size.
void write_record(char* to, const item_record& record);
void append_record(std::string& to, const item_record& record);

using record_visitor = std::function<void(const item_record&)>;
// Visits the sound records in bytes that have no header.
void read_records(std::string_view bytes, const record_visitor& visit);
// The same without the checks, for records that have not been on a disk or a network.
std::vector<item_record> split_records(std::string_view bytes);
// As `read_records`, for a file's content. It throws if a later xspawn has written the file at
// `path`.
void read_item_log(std::string_view content, const std::string& path, const record_visitor& visit);

} // namespace xspawn::jobs
