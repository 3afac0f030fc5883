#include "base/messages.hpp"

namespace xspawn {

bool tell(int socket, const json& fields, std::span<const int> fds) {
    std::string bytes;
    json::to_cbor(fields, bytes);
    return os::deliver(socket, bytes, fds);
}

std::optional<received> hear(int socket) {
    os::packet packet;
    if (!os::collect(socket, packet)) {
        return std::nullopt;
    }
    return received{json::from_cbor(packet.data), std::move(packet.fds)};
}

std::optional<json> ask(int socket, json fields, std::vector<int> fds) {
    auto way_back = os::make_packet_sockets();
    fields["wants_answer"] = true;
    fds.push_back(way_back.far.get());
    if (!tell(socket, fields, fds)) {
        return std::nullopt;
    }
    way_back.far.close();
    auto reply = hear(way_back.near.get());
    if (!reply) {
        return std::nullopt;
    }
    return std::make_optional(std::move(reply->fields));
}

void answer(const received& request, const json& fields) {
    if (request.fields.contains("wants_answer") && !request.fds.empty()) {
        tell(request.fds.back().get(), fields);
    }
}

} // namespace xspawn
