// The little of Jupyter's protocol that running cells takes.
#pragma once

#include "base/time.hpp"
#include "cli/kernel_link.hpp"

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
    void set_deadline(double seconds);

private:
    // Takes what has come within a short while.
    void hear();

    std::unique_ptr<kernel_link> m_link;
    listener m_on_message;
    std::string m_idle_after;
    std::string m_replied_to;
    json m_reply;
    int m_signal = 0;
    double m_deadline = std::numeric_limits<double>::infinity();
};

} // namespace xspawn::cli
