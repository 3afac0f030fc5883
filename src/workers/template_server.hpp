// The inside of a template: an interpreter that has only imported libraries, and gives workers.
#pragma once

#include "workers/messages.hpp"

namespace xspawn::workers {

// What the template needs from the interpreter that it runs in.
class template_host {
public:
    virtual ~template_host() = default;
    virtual bool has_module(const std::string& name) = 0;
    // Returns why the interpreter must not be forked after this import, or nothing.
    virtual std::string import_module(const std::string& name) = 0;
    // Likewise, for the values that a snapshot offers to templates.
    virtual std::string load_values(const std::string& snapshot) = 0;
    // The environment variables that imports have read since the last call.
    virtual std::set<std::string> take_variables_read() = 0;
    // Clears up after this template's imports, as it is about to exit unused.
    virtual void discard() = 0;
    // Fills in packages, search_path and the keys of files.
    virtual void describe(template_origin& made) = 0;
    virtual void before_fork() = 0;
    virtual void after_fork(bool in_child) = 0;
};

class template_server {
public:
    template_server(os::descriptor socket, template_host& host);

    // These two return only in a new worker, and give its socket. The template itself exits when
    // its owner hangs up or has had no use for it for a while.
    os::descriptor run();
    // For a worker that may start workers: forks it a template of its own before user code runs.
    // In the worker it gives that template's socket and sets `pid`; in the worker's workers, 0.
    os::descriptor fork_own_template(int& pid, std::span<const int> not_inherited);

    // For a worker, which has no more use for the server. A copy would write to thousands of pages.
    template_origin take_made() { return std::move(m_made); }

private:
    void compact_while_idle();
    std::optional<received> await_request();
    void prepare(const template_order& order);
    void import_or_exit(const std::string& name);
    void exit_if_unsafe(const std::string& name, std::string why);
    std::string hazard();
    // True in the process that is the branch. The descriptors are those of the message.
    bool branch_off(std::span<const os::descriptor> fds);
    [[noreturn]] void leave();

    os::descriptor m_socket;
    template_host& m_host;
    template_origin m_made;
    std::vector<std::string> m_own_files;
    std::set<std::string> m_varying;
    std::string m_package; // The last that the owner was told of.
    int m_orders_done = 0;
    std::chrono::milliseconds m_idle_limit = os::forever;
};

} // namespace xspawn::workers
