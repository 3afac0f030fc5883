// A worker's widgets that take input. Once the worker has ended, nobody can answer them.
#pragma once

#include "base/messages.hpp"

#include <set>

namespace xspawn::relay {

class controls {
public:
    // Call this with each Jupyter message that the worker sends.
    void note(const std::string& type, const json& content);
    // The content of a comm_msg for each, which makes the front end show it as disabled.
    std::vector<json> disable_all();

private:
    std::set<std::string> m_comm_ids;
};

} // namespace xspawn::relay
