// What the relay knows of one worker, at any depth. Passive: the relay's loop drives it.
//
// The relay is not the parent of nested workers and never reaps. It reads an exit code from the
// unreaped process, or is told it by the owner that reaped first.
#pragma once

#include "diagnose/fork_frames.hpp"
#include "diagnose/report.hpp"
#include "os/signals.hpp"
#include "os/survey.hpp"
#include "workers/status_page.hpp"

#include <chrono>

namespace xspawn::workers {

using clock = std::chrono::steady_clock;

struct stop_step {
    int signal;
    std::chrono::milliseconds then_wait;
};

// After the stop button, for as long as the worker stays at the interrupted work.
constexpr std::array interrupt_steps{stop_step{SIGINT, std::chrono::milliseconds(2000)},
                                     stop_step{SIGTERM, std::chrono::milliseconds(1000)},
                                     stop_step{os::sigkill, {}}};
// For ranks whose launch is over. Their code may have a handler that saves a checkpoint.
constexpr std::array rank_steps{stop_step{SIGTERM, std::chrono::milliseconds(3000)},
                                stop_step{os::sigkill, {}}};
// For ranks that the user has stopped, and that have no such handler.
constexpr std::array gentle_steps{interrupt_steps[0], rank_steps[0], rank_steps[1]};
constexpr std::array shutdown_steps{stop_step{SIGTERM, std::chrono::milliseconds(500)},
                                    stop_step{os::sigkill, {}}};

struct worker_identity {
    int pid = 0;
    std::string label;
    std::string role;
    std::string why_cold;
    bool is_fork = false;
    std::string why_kind;   // Why it is a fork of its owner, or else a clean worker.
    bool has_peers = false; // It is one of several ranks, which need not have started yet.
    int serves = 0;         // If it takes tasks, the pid of the process that gives them.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(worker_identity, pid, label, role, why_cold,
                                                is_fork, why_kind, has_peers, serves)

class worker {
public:
    // Questions go down `probe_socket`, and faulthandler's dumps come up.
    worker(worker_identity identity, int status_file, os::descriptor probe_socket,
           const diagnose::fork_frames& forks);

    const worker_identity& identity() const { return m_identity; }
    workers::status_page& status() { return m_status; }
    const workers::status_page& status() const { return m_status; }
    bool is_alive() const { return !m_exit_code; }
    // Its state is the user's work, which an interrupt must not cost.
    bool is_persistent() const { return m_identity.role == "persistent rank"; }
    // Whether it is starting or working, as opposed to waiting for work.
    bool is_busy() const;
    const os::process_facts& facts() const { return m_facts; }
    diagnose::track track() const;
    void add_fds(std::vector<int>& fds) const;

    // Reads its probe socket, and looks at the process if it may have ended or if `measure`.
    void observe(bool measure);
    bool has_unknown_exit() const;
    // Only an unknown code is replaced: its owner may learn it however late.
    void note_exit(int code);
    void note_error(diagnose::trace error, std::int64_t time);
    void note_exiting(diagnose::stack frames);
    // Its end will be no failure: the user or xspawn has asked for it.
    void expect_end() { m_end_expected = true; }
    // Its uncaught exception or unexpected end. With `any_exit`, exit code 0 counts too.
    std::optional<diagnose::failure> failure(bool any_exit) const;

    // Asks where it is, and what exception it is handling. The answer comes as an event.
    void probe();
    // Probes a worker that does not answer because it holds the GIL in native code.
    void probe_by_signal();
    void note_answer(diagnose::stack frames, std::optional<diagnose::trace> handling,
                     std::int64_t raised, bool has_run, std::string wait);
    bool has_answered() const;
    // Whether its main thread ran any Python between its last two answers.
    bool has_run() const { return m_answer && m_has_run; }
    // What it waited for at its last answer, if only another process can end that wait.
    std::string wait() const { return m_answer ? m_wait : ""; }
    diagnose::stack_sample stack_sample() const;
    // The exception that it was handling when last probed, as if it had failed with that.
    const std::optional<diagnose::failure>& unwinding() const { return m_unwinding; }

    // The steps end early if `cell` is given and the worker is done with it.
    void stop(std::span<const stop_step> steps, std::optional<cell_id> cell);
    void stop_rank(bool gently);
    void continue_stop();
    bool is_stopping() const { return is_alive() && !m_steps.empty(); }

private:
    struct counted_kills {
        os::memory_kills kills;
        clock::time_point seen_at;
    };

    void note_survived_kills();
    void await_exit_code();
    diagnose::failure blank_failure(std::int64_t time) const;

    bool has_lost_its_pool() const;

    worker_identity m_identity;
    workers::status_page m_status;
    os::descriptor m_probe_socket;
    const diagnose::fork_frames* m_forks;
    os::descriptor m_exit_signal;
    os::process_facts m_facts;
    os::memory_kills m_memory_kills; // The worker has outlived these.
    std::optional<counted_kills> m_unproven_kills;
    std::string m_dump;
    std::string m_wait;
    bool m_dump_was_asked_for = false;
    bool m_end_expected = false;
    bool m_has_run = false;
    std::optional<int> m_exit_code;
    std::optional<clock::time_point> m_ended_at; // While its code is unknown.
    std::optional<diagnose::failure> m_error;
    diagnose::stack m_exiting_at;
    std::optional<diagnose::failure> m_death;
    std::optional<diagnose::failure> m_unwinding;
    std::optional<diagnose::stack> m_answer;
    std::span<const stop_step> m_steps;
    std::optional<cell_id> m_stopped_cell;
    clock::time_point m_next_step;
};

} // namespace xspawn::workers
