// Typed messages between processes. Each channel declares its own in a messages.hpp, a line each:
//
//   constexpr message<int(std::string label)> enrol{"enrol"};
//
// `enrol("a")` is then what to send, and `dispatcher::on(enrol, handler)` serves it; the compiler
// checks both. They travel as CBOR, since paths and variables need not be UTF-8.
#pragma once

#include "os/packet.hpp"

#include <nlohmann/json.hpp>

#include <optional>

template <class Value>
struct nlohmann::adl_serializer<std::optional<Value>> {
    static void to_json(json& fields, const std::optional<Value>& from) {
        fields = from ? json(*from) : json();
    }
    static void from_json(const json& fields, std::optional<Value>& into) {
        into = fields.is_null() ? std::nullopt : std::optional<Value>(fields.get<Value>());
    }
};

namespace xspawn {

using json = nlohmann::json;

template <class Signature>
struct message;

template <class Reply, class... Arguments>
struct message<Reply(Arguments...)> {
    using reply = Reply;
    const char* op;

    json operator()(const Arguments&... arguments) const {
        return {{"op", op}, {"arguments", json::array({json(arguments)...})}};
    }
    bool matches(const json& fields) const { return fields.value("op", "") == op; }
    std::tuple<Arguments...> read(const json& fields) const {
        return fields.at("arguments").get<std::tuple<Arguments...>>();
    }
};

// Handlers get the `Context`, and then the message's arguments.
template <class... Context>
class dispatcher {
public:
    template <class Message, class Handler>
    void on(Message kind, Handler handler) {
        m_handlers[kind.op] = [=](const json& fields, Context... context) -> json {
            auto all = std::tuple_cat(std::tuple<Context...>(context...), kind.read(fields));
            if constexpr (std::is_void_v<typename Message::reply>) {
                std::apply(handler, std::move(all));
                return {};
            } else {
                return typename Message::reply(std::apply(handler, std::move(all)));
            }
        };
    }
    json operator()(const json& fields, Context... context) const {
        return m_handlers.at(fields.at("op"))(fields, context...);
    }

private:
    std::map<std::string, std::function<json(const json&, Context...)>> m_handlers;
};

struct received {
    json fields;
    std::vector<os::descriptor> fds;
};

// False, or nothing, if the other end has gone.
bool tell(int socket, const json& fields, std::span<const int> fds = {});
std::optional<received> hear(int socket);
// The request carries a socket for the answer as its last descriptor, so any number of processes
// and threads can ask over one shared socket.
std::optional<json> ask(int socket, json fields, std::vector<int> fds = {});
// Does nothing if the request wants no answer.
void answer(const received& request, const json& fields);

} // namespace xspawn
