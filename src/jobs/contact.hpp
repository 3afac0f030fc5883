// How agents reach a job's supervisor. It is kept as contact.json.
#pragma once

#include "base/messages.hpp"

namespace xspawn::jobs {

struct contact {
    std::string address;
    int port = 0;
    std::string key;
    std::string token;
    std::string folder;  // The job's, on the supervisor's host.
    int engine_port = 0; // A free one, for an engine that must be told where to meet.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(contact, address, port, key, token, folder, engine_port)

} // namespace xspawn::jobs
