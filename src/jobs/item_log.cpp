#include "jobs/item_log.hpp"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace xspawn::jobs {
namespace {

static_assert(std::endian::native == std::endian::little);

struct record_head {
    std::uint64_t check = 0;
    std::uint64_t size = 0;
    std::int64_t index = 0;
    item_key key;
};
static_assert(sizeof(record_head) == 40);

std::uint64_t check_of(const char* record, std::size_t size) {
    constexpr auto skipped = sizeof(record_head::check);
    return XXH3_64bits(record + skipped, size - skipped);
}

template <class Visit>
void for_each_whole(std::string_view bytes, const Visit& visit) {
    record_head head;
    while (bytes.size() > sizeof head) {
        std::memcpy(static_cast<void*>(&head), bytes.data(), sizeof head);
        if (head.size == 0 || head.size > bytes.size() - sizeof head) {
            return;
        }
        const item_record record{head.index, head.key, bytes.substr(sizeof head, head.size)};
        visit(record, &bytes.front(), head.check);
        bytes.remove_prefix(record.size());
    }
}

} // namespace

item_key item_key::of(std::string_view bytes) {
    const auto sum = XXH3_128bits(bytes.data(), bytes.size());
    return {sum.high64, sum.low64};
}

std::size_t item_record::size() const {
    return sizeof(record_head) + payload.size();
}

void write_record(char* to, const item_record& record) {
    const record_head head{0, record.payload.size(), record.index, record.key};
    std::memcpy(to, &head, sizeof head);
    std::memcpy(to + sizeof head, record.payload.data(), record.payload.size());
    const auto check = check_of(to, record.size());
    std::memcpy(to, &check, sizeof check);
}

void append_record(std::string& to, const item_record& record) {
    const auto start = to.size();
    to.resize(start + record.size());
    write_record(&to[start], record);
}

void read_records(std::string_view bytes, const record_visitor& visit) {
    for_each_whole(bytes, [&](const item_record& record, const char* start, std::uint64_t check) {
        if (check == check_of(start, record.size()) && record.index >= 0) {
            visit(record);
        }
    });
}

std::vector<item_record> split_records(std::string_view bytes) {
    constexpr std::size_t most_reserved = 8192;
    std::vector<item_record> records;
    records.reserve(std::min(bytes.size() / sizeof(record_head), most_reserved));
    for_each_whole(bytes, [&](const item_record& record, const char* /*start*/,
                              std::uint64_t /*check*/) { records.push_back(record); });
    return records;
}

void read_item_log(std::string_view content, const std::string& path, const record_visitor& visit) {
    constexpr std::string_view any_version = "xspawn items ";
    if (content.starts_with(item_log_header)) {
        read_records(content.substr(item_log_header.size()), visit);
    } else if (content.size() >= item_log_header.size() && content.starts_with(any_version)) {
        throw std::runtime_error(path + " was written by a later xspawn; upgrade xspawn");
    }
}

} // namespace xspawn::jobs
