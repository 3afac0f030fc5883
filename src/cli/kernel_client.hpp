// A kernel of the command's own, and the little of Jupyter's protocol that running cells takes.
// The sockets are files in a private folder, so messages need no signature.
#pragma once

#include "base/messages.hpp"
#include "base/time.hpp"
#include "cli/installation.hpp"
#include "os/folder.hpp"
#include "os/program.hpp"

#include <zmq.hpp>

#include <functional>

namespace xspawn::cli {

class kernel_client {
public:
    // The id of the request that a message belongs to, and its type and content.
    using listener = std::function<void(const std::string&, const std::string&, json)>;

    // In the current folder.
    kernel_client(const installation& own, listener on_message);
    kernel_client(const kernel_client&) = delete;
    kernel_client& operator=(const kernel_client&) = delete;
    ~kernel_client();

    // Returns the reply's content. A signal that this process has caught interrupts the cell, and a
    // second one throws, as does the kernel's death.
    json execute(const std::string& id, const std::string& code, bool silent = false);
    // The signal that has interrupted a cell, or 0.
    int signal() const { return m_signal; }
    // Then a cell is interrupted as if by SIGALRM. One that goes on regardless is given up.
    void set_deadline(double seconds) { m_deadline = steady_time() + seconds; }

private:
    static void send(zmq::socket_t& socket, const std::string& id, const char* type,
                     const json& content);
    // Takes what has come within a short while.
    void hear();

    os::private_folder m_folder;
    listener m_on_message;
    zmq::context_t m_context;
    zmq::socket_t m_shell{m_context, zmq::socket_type::dealer};
    zmq::socket_t m_control{m_context, zmq::socket_type::dealer};
    zmq::socket_t m_iopub{m_context, zmq::socket_type::sub};
    std::optional<os::child> m_process;
    std::string m_idle_after;
    std::string m_replied_to;
    json m_reply;
    int m_signal = 0;
    double m_deadline = std::numeric_limits<double>::infinity();
};

} // namespace xspawn::cli
