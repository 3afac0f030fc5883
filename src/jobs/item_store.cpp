#include "jobs/item_store.hpp"

#include "jobs/tray.hpp"

#include <algorithm>

namespace xspawn::jobs {
namespace {

namespace fs = std::filesystem;

constexpr const char* items_folder = "items";
constexpr const char* list_file = "list";

std::string log_name(const fs::path& job_folder) {
    return job_folder.filename().string() + ".log";
}

fs::path made_folder(const fs::path& job_folder) {
    fs::create_directory(job_folder / items_folder);
    return job_folder / items_folder;
}

// Logs and trays, in an order that is the same for every reader.
std::vector<fs::path> result_files(const fs::path& job_folder) {
    std::vector<fs::path> found;
    std::error_code missing;
    for (const auto& each : fs::directory_iterator(job_folder / items_folder, missing)) {
        if (each.path().extension() == ".log" || each.path().extension() == ".tray") {
            found.push_back(each.path());
        }
    }
    std::ranges::sort(found);
    return found;
}

std::string job_of(const fs::path& file) {
    const auto name = file.filename().string();
    return name.substr(0, name.find_first_of("-."));
}

} // namespace

bool is_failure(std::string_view payload) {
    return payload.starts_with(static_cast<char>(payload_kind::failure));
}

bool is_result(std::string_view payload) {
    return !payload.empty() && !is_failure(payload);
}

item_writer::item_writer(fs::path job_folder)
    : m_job_folder(std::move(job_folder)),
      m_log(made_folder(m_job_folder) / log_name(m_job_folder)),
      m_list(m_job_folder / items_folder / list_file) {
    for (auto* file : {&m_log, &m_list}) {
        if (file->size() == 0) {
            file->append(item_log_header);
        }
    }
}

fs::path item_writer::make_tray(int number) const {
    auto path = m_job_folder / items_folder /
                (m_job_folder.filename().string() + "-" + std::to_string(number) + ".tray");
    tray::make_file(path);
    return path;
}

void item_writer::adopt(const fs::path& earlier_job) const {
    for (const auto& file : result_files(earlier_job)) {
        const auto own = m_job_folder / items_folder / file.filename();
        std::error_code error;
        if (fs::exists(own, error) || fs::file_size(file, error) <= item_log_header.size()) {
            continue;
        }
        // A tray is written over for as long as its map runs, so a link to it would not keep.
        if (file.extension() == ".log") {
            fs::create_hard_link(file, own, error);
        }
        if (!fs::exists(own, error)) {
            fs::copy_file(file, own, error); // The items of a file that has gone are computed.
        }
    }
}

bool item_writer::catch_up() {
    const bool has_log = m_log.catch_up();
    const bool has_list = m_list.catch_up();
    m_log.close();
    m_list.close();
    return has_log && has_list;
}

std::map<std::string, std::string> item_writer::unsaved() const {
    std::map<std::string, std::string> found;
    if (m_log.size_held() > 0) {
        found[log_name(m_job_folder)] = m_log.content();
    }
    if (m_list.size_held() > 0) {
        found[list_file] = m_list.content();
    }
    return found;
}

item_table::item_table(const fs::path& job_folder, std::map<std::string, std::string> unsaved)
    : m_unsaved(std::move(unsaved)) {
    const auto own_id = job_folder.filename().string();
    for (const auto& file : result_files(job_folder)) {
        const auto* job = &m_texts.emplace_back(job_of(file));
        const bool is_own = *job == own_id;
        read(file, [&](const item_record& record) {
            if (is_own) {
                put(record.index, record.payload);
            } else if (record.key.is_reusable() && is_result(record.payload)) {
                m_earlier.try_emplace(record.key, origin{record.payload, job, record.index});
            }
        });
    }
    read(job_folder / items_folder / list_file,
         [this](const item_record& record) { note_listed(record); });
}

void item_table::read(const fs::path& file, const record_visitor& visit) {
    std::string_view content;
    std::error_code missing;
    if (const auto held = m_unsaved.find(file.filename().string()); held != m_unsaved.end()) {
        content = held->second;
    } else if (file.extension() == ".tray") { // Its worker may write over it at any time.
        content = m_texts.emplace_back(os::read_file(file));
    } else if (fs::file_size(file, missing) > 0 && !missing) {
        const auto bytes = m_files.emplace_back(file).bytes();
        content = {bytes.data(), bytes.size()};
    }
    read_item_log(content, file.string(), visit);
}

void item_table::put(std::int64_t index, std::string_view payload) {
    const auto at = static_cast<std::size_t>(index);
    if (at >= m_payloads.size()) {
        m_payloads.resize(at + 1);
    }
    // A result outweighs the failure of another attempt.
    if (!is_result(m_payloads[at])) {
        m_payloads[at] = payload;
    }
}

void item_table::note_listed(const item_record& record) {
    if (record.kind() == payload_kind::total) {
        m_total = record.index;
        m_payloads.resize(std::max(m_payloads.size(), static_cast<std::size_t>(record.index)));
    } else if (record.kind() != payload_kind::reused) {
        m_params[record.index] = record.payload;
    } else if (const auto* earlier = find_earlier(record.key)) {
        put(record.index, earlier->payload);
    }
}

std::int64_t item_table::count_results() const {
    return std::ranges::count_if(m_payloads, is_result);
}

const item_table::origin* item_table::find_earlier(const item_key& key) const {
    const auto found = m_earlier.find(key);
    return found == m_earlier.end() ? nullptr : &found->second;
}

} // namespace xspawn::jobs
