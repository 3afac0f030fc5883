#include "jobs/journal.hpp"

#include "os/files.hpp"

#include <cmath>
#include <ranges>

namespace xspawn::jobs {
namespace {

constexpr int format_version = 1;

} // namespace

std::string to_text(const json& value) {
    return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

std::vector<std::pair<double, diagnose::metric_values>> metrics_in(const entry& what) try {
    return what.type == "metrics" ? what.content.at("rows") : json::array();
} catch (const json::exception&) {
    return {};
}

int attempt_in(const entry& what) {
    const auto number = what.content.value("attempt", json());
    return number.is_number_integer() ? number.get<int>() : 0;
}

std::optional<diagnose::reported_item> item_in(const entry& what) try {
    return what.content.value("item", json()).get<std::optional<diagnose::reported_item>>();
} catch (const json::exception&) {
    return std::nullopt;
}

std::string reporter_of(const entry& what) {
    const auto item = item_in(what);
    return item ? std::to_string(item->index) + "/" + std::to_string(item->rank) : what.label;
}

journal_writer::journal_writer(const std::string& path) : m_file(path) {
    if (m_file.size() == 0) {
        m_file.append(to_text({{"version", format_version}}) + "\n");
        return;
    }
    for (journal_reader earlier(path); !earlier.is_at_end();) {
        for (const auto& each : earlier.read()) {
            note_latest(each);
        }
    }
    m_file.append("\n"); // Its last line may be torn.
}

void journal_writer::note_latest(const entry& what) {
    constexpr std::size_t most_names = 256;
    constexpr std::size_t most_reporters = 10'000;
    const auto reporter = reporter_of(what);
    for (const auto& [time, values] : metrics_in(what)) {
        for (const auto& [name, value] : values) {
            auto known = std::ranges::find(m_latest, name, &last_values::name);
            if (known == m_latest.end() && m_latest.size() < most_names) {
                known = m_latest.insert(known, {name});
            }
            if (known != m_latest.end() &&
                (known->by_label.size() < most_reporters || known->by_label.contains(reporter))) {
                known->by_label[reporter] = value;
            }
        }
    }
}

void journal_writer::append(const entry& what) {
    constexpr std::size_t most_held = std::size_t{128} << 20U;
    note_latest(what);
    if (!m_file.catch_up() && m_file.size_held() > most_held * (what.type == "metrics" ? 2 : 1)) {
        m_has_lost = true;
        return;
    }
    m_file.append(to_text({{"time", wall_time()},
                           {"rank", what.rank},
                           {"label", what.label},
                           {"type", what.type},
                           {"content", what.content}}) +
                  "\n");
}

diagnose::metric_values journal_writer::latest_metrics() const {
    diagnose::metric_values latest;
    for (const auto& [name, by_label] : m_latest) {
        const auto values = by_label | std::views::values;
        const auto [lowest, highest] = std::ranges::minmax(values, {}, diagnose::number_in);
        double mean = 0;
        for (const auto& value : values) {
            mean += diagnose::number_in(value) / static_cast<double>(by_label.size());
        }
        if (diagnose::is_position(name) || (lowest == highest && !std::isnan(mean))) {
            latest.emplace_back(name, highest);
        } else {
            latest.emplace_back(name,
                                std::isfinite(mean) ? json(mean) : json(std::to_string(mean)));
        }
    }
    return latest;
}

void journal_writer::notice(const std::string& text) {
    if (!text.empty()) {
        append({-1, "", "stream", {{"name", "stderr"}, {"text", text}}});
    }
}

std::vector<entry> journal_reader::read() {
    constexpr std::size_t block = std::size_t{4} << 20U;
    const auto part = os::read_part(m_path, m_offset, block);
    m_offset += part.size();
    m_is_at_end = part.size() < block;
    return parse(part);
}

std::vector<entry> journal_reader::parse(std::string_view bytes) {
    m_unfinished += bytes;
    std::vector<entry> entries;
    std::string_view rest = m_unfinished;
    for (auto end = rest.find('\n'); end != rest.npos; end = rest.find('\n')) {
        auto line = json::parse(rest.substr(0, end), nullptr, false);
        rest.remove_prefix(end + 1);
        if (!line.is_object()) {
            continue;
        }
        if (line.contains("version") && line["version"] != format_version) {
            throw std::runtime_error(m_path + " was written by a later xspawn; upgrade xspawn");
        }
        if (line["rank"].is_number() && line["label"].is_string() && line["type"].is_string() &&
            line["content"].is_object()) {
            entries.push_back(
                {line["rank"], line["label"], line["type"], std::move(line["content"])});
        }
    }
    m_unfinished.erase(0, m_unfinished.size() - rest.size());
    return entries;
}

} // namespace xspawn::jobs
