#include "jobs/item_dealer.hpp"

namespace xspawn::jobs {

item_dealer::item_dealer(const job& work)
    : m_writer(work.folder()), m_uses(work.folder() / "uses" / "own.jsonl"),
      m_world(static_cast<std::size_t>(work.plan().world())) {}

void item_dealer::begin_attempt(double now) {
    const item_table items(m_writer.job_folder(), m_writer.unsaved());
    m_waiting.clear();
    m_endings.clear();
    m_unfinished.clear();
    m_bytes_of_uses.clear();
    m_oldest.clear();
    for (const auto payload : items.payloads()) {
        if (!is_result(payload)) {
            m_waiting.push_back(std::ssize(m_endings));
        }
        m_endings.push_back(is_result(payload) ? ending::result : ending::none);
    }
    m_counts = {items.count_results(), 0, items.total()};
    m_progress = {m_counts.done, now};
}

std::vector<std::int64_t> item_dealer::deal(std::size_t wanted) {
    // Towards the end the shares shrink, so that the ranks finish together.
    const auto share = std::max<std::size_t>(m_waiting.size() / (2 * m_world), 1);
    const auto end = m_waiting.begin() +
                     static_cast<std::ptrdiff_t>(std::min({wanted, share, m_waiting.size()}));
    std::vector<std::int64_t> dealt(m_waiting.begin(), end);
    m_waiting.erase(m_waiting.begin(), end);
    return dealt;
}

bool item_dealer::keep_uses(int rank, const item_record& record) {
    const auto lines = record.payload.substr(1);
    if (record.index != m_bytes_of_uses[rank]) {
        return false;
    }
    m_bytes_of_uses[rank] += std::ssize(lines);
    if (!lines.empty()) {
        m_uses.append(lines);
    }
    return m_uses.catch_up();
}

void item_dealer::keep(int rank, std::string_view piece, bool is_last) {
    m_unfinished[rank] += piece;
    if (!is_last) {
        return;
    }
    // Only sound records are stored: a piece may have been lost with a connection.
    std::string sound;
    bool has_all_uses = false;
    read_records(std::exchange(m_unfinished[rank], {}), [&](const item_record& record) {
        if (record.kind() == payload_kind::uses) {
            has_all_uses = keep_uses(rank, record);
            return;
        }
        append_record(sound,
                      {record.index, has_all_uses ? record.key : item_key(), record.payload});
        auto& known = m_endings.at(static_cast<std::size_t>(record.index));
        m_counts.done += known == ending::none ? 1 : 0;
        m_counts.failed -= known == ending::failure ? 1 : 0;
        known = is_failure(record.payload) ? ending::failure : ending::result;
        m_counts.failed += known == ending::failure ? 1 : 0;
    });
    m_writer.add_results(sound);
}

void item_dealer::note_oldest(int rank, std::optional<ranks::oldest_item> oldest) {
    m_oldest[rank] = std::move(oldest);
}

std::string item_dealer::progress_line(double now) {
    std::optional<ranks::oldest_item> oldest;
    for (const auto& [rank, item] : m_oldest) {
        if (item && (!oldest || item->seconds > oldest->seconds)) {
            oldest = item;
        }
    }
    return m_progress.line(m_counts, oldest, now);
}

bool item_dealer::catch_up() {
    const bool has_uses = m_uses.catch_up();
    return m_writer.catch_up() && has_uses;
}

outcome item_dealer::conclude(const outcome& of_ranks) {
    return conclude_map(item_table(m_writer.job_folder(), m_writer.unsaved()), of_ranks);
}

} // namespace xspawn::jobs
