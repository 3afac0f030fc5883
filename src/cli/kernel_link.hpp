// A kernel of the command's own, and the carrying of messages to and from it. link_zmq.cpp does
// that where xspawn is built with ZeroMQ, and link_python.cpp elsewhere.
#pragma once

#include "base/messages.hpp"
#include "cli/installation.hpp"

#include <memory>

namespace xspawn::cli {

class kernel_link {
public:
    struct message {
        bool is_output = false; // Otherwise it is a reply.
        std::string type;
        std::string request; // The id of its parent.
        json content;
    };

    // In the current folder.
    static std::unique_ptr<kernel_link> start(const installation& own);
    virtual ~kernel_link() = default;

    // Only a shutdown_request goes by the control channel.
    virtual void send(const std::string& id, const std::string& type, const json& content) = 0;
    // What has come within a short while.
    virtual std::optional<message> receive() = 0;
    virtual void interrupt() = 0;
    // Once the kernel has ended: how, and what it wrote.
    virtual std::optional<std::string> ending() = 0;
};

} // namespace xspawn::cli
