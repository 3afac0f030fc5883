// Records and requests in packets. They are CBOR, since paths and variables need not be UTF-8.
// A request that wants an answer carries a socket for it as its last descriptor, so any number of
// processes and threads can ask over one shared socket.
#pragma once

#include "os/packet.hpp"

#include <nlohmann/json.hpp>

#include <optional>

namespace xspawn::supervise {

using json = nlohmann::json;

struct record {
    json fields;
    std::vector<os::descriptor> fds;
};

// False, or nothing, if the other end has gone.
bool tell(int socket, const json& fields, std::span<const int> fds = {});
std::optional<record> hear(int socket);
std::optional<json> ask(int socket, json fields, std::vector<int> fds = {});
// Does nothing if the request wants no answer.
void answer(const record& request, const json& fields);

} // namespace xspawn::supervise
