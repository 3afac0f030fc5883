#include "jobs/journal.hpp"

#include "os/files.hpp"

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

journal_writer::journal_writer(const std::string& path) : m_file(os::open_to_append(path)) {
    os::write_all(m_file.get(), to_text({{"version", format_version}}) + "\n");
}

void journal_writer::append(const entry& what) {
    constexpr std::size_t most_names = 8;
    for (const auto& [time, values] : metrics_in(what)) {
        for (const auto& value : values) {
            const auto known =
                std::ranges::find(m_latest, value.first, &std::pair<std::string, json>::first);
            if (known != m_latest.end()) {
                known->second = value.second;
            } else if (m_latest.size() < most_names) {
                m_latest.push_back(value);
            }
        }
    }
    const auto line = to_text({{"time", wall_time()},
                               {"rank", what.rank},
                               {"label", what.label},
                               {"type", what.type},
                               {"content", what.content}});
    try {
        os::write_all(m_file.get(), (std::exchange(m_is_torn, false) ? "\n" : "") + line + "\n");
    } catch (const std::system_error&) {
        m_is_torn = m_has_lost = true;
    }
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
    m_unfinished += part;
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
