// What a map keeps in `items/`, in its job's folder. All these files are item logs (item_log.hpp):
//
//   ID.log      the results and failures of the job with that id
//   ID-N.tray   the newest of those, until the owner has copied them to the log; see tray.hpp
//   list        this map's number of items, the first items' parameters, and which it has reused
//
// Each file has one writer, which is the process that holds its job's lock. Maps that share a name
// therefore cannot mix or damage each other's results. A map that resumes has hard links to the
// earlier maps' logs, so it keeps the reused results when those jobs are removed.
#pragma once

#include "jobs/item_log.hpp"
#include "jobs/patient_file.hpp"
#include "os/mapping.hpp"

#include <deque>
#include <map>
#include <unordered_map>

namespace xspawn::jobs {

// Passive, and not thread-safe. What a full disk has no room for waits in memory.
class item_writer {
public:
    explicit item_writer(std::filesystem::path job_folder);

    const std::filesystem::path& job_folder() const { return m_job_folder; }
    // Makes the file, and returns its path.
    std::filesystem::path make_tray(int number) const;
    // Takes over the results of an earlier map, with those that it had itself taken over.
    void adopt(const std::filesystem::path& earlier_job) const;

    void add_results(std::string_view records) { m_log.append(records); }
    void add_to_list(std::string_view records) { m_list.append(records); }
    // Tries again to write what waits, and frees the descriptors. Returns whether all is on disk.
    bool catch_up();
    // The whole content of each file that is partly in memory, by the file's name.
    std::map<std::string, std::string> unsaved() const;

private:
    std::filesystem::path m_job_folder;
    patient_file m_log;
    patient_file m_list;
};

// A map's items, as its folder has them at one moment. The payloads last as long as the table.
class item_table {
public:
    struct origin {
        std::string_view payload;
        const std::string* job = nullptr; // The id of the job that computed it.
        std::int64_t index = 0;           // Its index in that job.
    };

    explicit item_table(const std::filesystem::path& job_folder,
                        std::map<std::string, std::string> unsaved = {});
    item_table(const item_table&) = delete;
    item_table& operator=(const item_table&) = delete;

    // It is not known while a generator is still being read.
    std::optional<std::int64_t> total() const { return m_total; }
    // By index: a result, a failure, or nothing if the item has not ended.
    const std::vector<std::string_view>& payloads() const { return m_payloads; }
    const std::map<std::int64_t, std::string_view>& params() const { return m_params; }
    std::int64_t count_results() const;
    // The result that an earlier map has under this key, or null.
    const origin* find_earlier(const item_key& key) const;

private:
    void read(const std::filesystem::path& file, const record_visitor& visit);
    void put(std::int64_t index, std::string_view payload);
    void note_listed(const item_record& record);

    std::map<std::string, std::string> m_unsaved;
    std::deque<os::mapping> m_files;
    std::deque<std::string> m_texts;
    std::unordered_map<item_key, origin, item_key::hash> m_earlier;
    std::vector<std::string_view> m_payloads;
    std::map<std::int64_t, std::string_view> m_params;
    std::optional<std::int64_t> m_total;
};

bool is_failure(std::string_view payload);
bool is_result(std::string_view payload);

} // namespace xspawn::jobs
