// A map's items and results as payloads (see jobs/item_log.hpp), and an item's key. Most are plain
// values, for which no Python code runs. All of this needs the GIL.
#pragma once

#include "jobs/item_log.hpp"
#include "python/bindings.hpp"

namespace xspawn::python {

// These replace the content of `payload`. They return false if the value is not of their sort.
bool pack_number(py::handle value, std::string& payload);
// A plain value is a few numbers and strings, perhaps in lists, tuples and dicts.
bool pack_plain(py::handle value, std::string& payload);

// Returns a null object if the payload is neither a number nor a plain value.
py::object unpack_plain(std::string_view payload);

// For a plain value, this gives bytes that are equal in any two processes if the values are, and if
// the files that their strings name have the same sizes and times.
bool identify_plain(py::handle value, std::string& identity);
// The size and time of a regular file. It is empty if the text names no such file.
std::string file_stamp(std::string_view path);

// Records that are kept in memory, such as a chunk of items on its way to a worker.
class record_batch {
public:
    explicit record_batch(std::string bytes);
    record_batch(const record_batch&) = delete;
    record_batch& operator=(const record_batch&) = delete;

    const std::string& bytes() const { return m_bytes; }
    const std::vector<jobs::item_record>& records() const { return m_records; }

private:
    std::string m_bytes;
    std::vector<jobs::item_record> m_records;
};

} // namespace xspawn::python
