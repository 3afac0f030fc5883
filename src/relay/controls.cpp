#include "relay/controls.hpp"

#include <utility>

namespace xspawn::relay {

void controls::note(const std::string& type, const json& content) {
    if (type == "comm_open" && content.contains("/data/state/disabled"_json_pointer)) {
        m_comm_ids.insert(content.value("comm_id", ""));
    } else if (type == "comm_close") {
        m_comm_ids.erase(content.value("comm_id", ""));
    }
}

std::vector<json> controls::disable_all() {
    const json update{
        {"method", "update"}, {"state", {{"disabled", true}}}, {"buffer_paths", json::array()}};
    std::vector<json> messages;
    for (const auto& id : std::exchange(m_comm_ids, {})) {
        messages.push_back({{"comm_id", id},
                            {"data", update},
                            {"metadata", json::object()},
                            {"buffers", json::array()}});
    }
    return messages;
}

} // namespace xspawn::relay
