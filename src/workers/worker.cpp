#include "workers/worker.hpp"

#include "os/files.hpp"
#include "os/packet.hpp"
#include "os/process.hpp"

namespace xspawn::workers {

using namespace std::chrono_literals;

namespace {

constexpr const char* crash_title = "Fatal Python error";

// The signal that faulthandler's first line names.
std::optional<int> signal_of_crash(std::string_view dump) {
    const std::array<std::pair<std::string_view, int>, 5> names{{{"Segmentation", SIGSEGV},
                                                                 {"Aborted", SIGABRT},
                                                                 {"Bus error", os::sigbus},
                                                                 {"Floating", SIGFPE},
                                                                 {"Illegal", SIGILL}}};
    for (const auto& [name, signal] : names) {
        if (dump.substr(0, dump.find('\n')).find(name) != dump.npos) {
            return signal;
        }
    }
    return std::nullopt;
}

} // namespace

worker::worker(worker_identity identity, int status_file, os::descriptor probe_socket,
               const diagnose::fork_frames& forks)
    : m_identity(std::move(identity)), m_status(status_file),
      m_probe_socket(std::move(probe_socket)), m_forks(&forks),
      m_exit_signal(os::open_exit_signal(m_identity.pid)),
      m_facts(os::facts_of(m_identity.pid).value_or(os::process_facts{})),
      m_memory_kills(os::count_memory_kills()) {
    m_facts.resident_bytes = 0; // Its size at birth says nothing.
}

// It waits for requests of its library's own, so it belongs to no cell.
static bool is_service(const worker_identity& who) {
    return who.role == "manager" || who.role == "service";
}

bool worker::is_busy() const {
    return is_alive() && !is_service(m_identity) &&
           (m_status.state() == activity::starting || m_status.state() == activity::working);
}

diagnose::track worker::track() const {
    auto own = is_service(m_identity) ? diagnose::track{} : m_status.past().read();
    own.label = m_identity.label;
    return own;
}

void worker::add_fds(std::vector<int>& fds) const {
    for (const auto* fd : {&m_probe_socket, &m_exit_signal}) {
        if (*fd) {
            fds.push_back(fd->get());
        }
    }
}

// Such a worker would wait for a task for ever: it holds the other end of its queue itself, if it
// is a fork or an executor's.
bool worker::has_lost_its_pool() const {
    if (m_identity.serves == 0 || m_facts.parent == m_identity.serves) {
        return false;
    }
    const auto owner = os::facts_of(m_identity.serves);
    return owner ? owner->has_ended : !os::exists(m_identity.serves);
}

void worker::observe(bool measure) {
    constexpr std::size_t longest_dump = std::size_t{1} << 20U;
    if (m_probe_socket &&
        (!os::read_available(m_probe_socket.get(), m_dump) || m_dump.size() > longest_dump)) {
        m_probe_socket.close();
    }
    const bool ended = m_exit_signal && os::wait_readable(m_exit_signal.get(), 0ms);
    if (!is_alive() || !(ended || measure)) {
        return;
    }
    const auto now = os::facts_of(m_identity.pid);
    const bool is_same = now && now->started == m_facts.started;
    if (const auto code = is_same && now->exit_code ? now->exit_code
                          : now && !is_same         ? std::nullopt
                                                    : os::peek_at_child(m_identity.pid)) {
        note_exit(*code);
    } else if (ended || (now ? !is_same || now->has_ended : !os::exists(m_identity.pid))) {
        await_exit_code();
    } else if (now && now->resident_bytes > 0) {
        m_facts = *now;
        note_survived_kills();
        if (!is_stopping() && has_lost_its_pool()) {
            expect_end();
            stop(shutdown_steps, std::nullopt);
        }
    }
    if (ended) {
        m_exit_signal.close();
    }
}

// The system counts an out-of-memory kill before its victim has exited. A new count is therefore
// put down to another process only once this worker has lived on for a second.
void worker::note_survived_kills() {
    if (!m_unproven_kills) {
        if (const auto kills = os::count_memory_kills(); kills.count != m_memory_kills.count) {
            m_unproven_kills = {kills, clock::now()};
        }
    } else if (clock::now() - m_unproven_kills->seen_at > 1s) {
        m_memory_kills = m_unproven_kills->kills;
        m_unproven_kills.reset();
    }
}

// It has been reaped, or the system keeps the code for its owner, who is then about to tell us.
void worker::await_exit_code() {
    m_ended_at = m_ended_at.value_or(clock::now());
    if (const auto code = m_status.exit_code()) {
        note_exit(*code);
    } else if (clock::now() - *m_ended_at > 1s) {
        const auto at = std::min(m_dump.rfind(crash_title), m_dump.size());
        const auto signal = signal_of_crash(std::string_view(m_dump).substr(at));
        note_exit(signal ? -*signal : os::unknown_exit);
    }
}

diagnose::failure worker::blank_failure(std::int64_t time) const {
    diagnose::failure what;
    what.worker = m_identity.label;
    what.pid = m_identity.pid;
    what.time = time;
    return what;
}

bool worker::has_unknown_exit() const {
    return m_exit_code == os::unknown_exit;
}

void worker::note_exit(int code) {
    if (m_exit_code && !has_unknown_exit()) {
        return;
    }
    m_exit_code = code;
    os::remove_remains_of(m_identity.pid);
    if (m_probe_socket) {
        os::read_available(m_probe_socket.get(), m_dump);
    }
    m_probe_socket.close();
    m_exit_signal.close();
    auto death = blank_failure(std::chrono::nanoseconds(clock::now().time_since_epoch()).count());
    death.time = m_death ? m_death->time : death.time;
    death.exit_code = code;
    death.last_size = m_facts.resident_bytes;
    // On Windows it also writes of exceptions that are then handled.
    const auto* title = os::is_exception_code(code) && m_dump.find(crash_title) == m_dump.npos
                            ? "Windows fatal exception"
                            : crash_title;
    if (const auto at = m_dump.rfind(title); at != m_dump.npos) {
        const auto dump = std::string_view(m_dump).substr(at);
        death.last_stack = m_forks->resolve(diagnose::parse_dump(dump));
        if (const auto signal = signal_of_crash(dump); signal && (m_end_expected || code > 0)) {
            // It was stopped while it wrote the dump, or Windows gave it code 3, as for all
            // signals.
            death.exit_code = -*signal;
        }
    }
    if (const auto kills = code == -os::sigkill ? os::count_memory_kills() : m_memory_kills;
        kills.count > m_memory_kills.count) {
        death.memory_evidence = std::string("at that moment the system killed a process ") +
                                (kills.whole_host ? "on this host" : "in this control group") +
                                " for lack of memory";
    }
    m_death = std::move(death);
}

void worker::note_exiting(diagnose::stack frames) {
    // The exit passes further guards on its way out, and the first has seen the user's frames.
    if (m_exiting_at.empty()) {
        m_exiting_at = std::move(frames);
    }
}

void worker::note_error(diagnose::trace error, std::int64_t time) {
    m_error = blank_failure(time);
    m_error->error = std::move(error);
}

std::optional<diagnose::failure> worker::failure(bool any_exit) const {
    if (m_error) {
        return m_error;
    }
    // A crash is a crash even while it is being stopped.
    const bool counts = m_death && (!m_death->last_stack.empty() ||
                                    (!m_end_expected && (any_exit || m_exit_code != 0)));
    auto death = counts ? m_death : std::nullopt;
    if (death && death->last_stack.empty()) {
        death->last_stack = m_exiting_at;
    }
    return death;
}

void worker::probe() {
    m_answer.reset();
    m_unwinding.reset();
    m_dump_was_asked_for = false;
    if (m_probe_socket) {
        os::send_if_room(m_probe_socket.get(), "?");
    }
}

void worker::probe_by_signal() {
    // One that is starting has no handler yet, and would die of it.
    if (is_alive() && !m_answer && m_status.state() == activity::working) {
        m_dump.clear();
        m_dump_was_asked_for = true;
        os::signal_process(m_identity.pid, os::stack_signal());
    }
}

void worker::note_answer(diagnose::stack frames, std::optional<diagnose::trace> handling,
                         std::int64_t raised, bool has_run, std::string wait) {
    m_has_run = has_run;
    m_wait = std::move(wait);
    m_answer = m_forks->resolve(std::move(frames));
    if (handling) {
        m_unwinding = blank_failure(raised);
        m_unwinding->error = std::move(handling);
    }
}

bool worker::has_answered() const {
    return m_answer || !is_alive() || m_status.state() == activity::starting;
}

diagnose::stack_sample worker::stack_sample() const {
    if (!m_answer && m_dump_was_asked_for && !m_dump.empty()) {
        return {m_identity.label, m_forks->resolve(diagnose::parse_dump(m_dump))};
    }
    const bool starting = m_status.state() == activity::starting;
    return {m_identity.label, !m_answer && starting ? diagnose::stack{} : m_answer};
}

void worker::stop(std::span<const stop_step> steps, std::optional<cell_id> cell) {
    m_steps = steps;
    m_stopped_cell = cell;
    m_next_step = clock::now();
    continue_stop();
}

void worker::stop_rank(bool gently) {
    if (gently && is_stopping()) { // The stop button has reached it.
        m_stopped_cell.reset();
    } else if (gently && m_status.state() == activity::working &&
               !os::has_handler(m_identity.pid, SIGTERM)) {
        m_status.cancel(m_status.cell());
        stop(gentle_steps, std::nullopt);
    } else {
        stop(rank_steps, std::nullopt);
    }
}

void worker::continue_stop() {
    if (!is_stopping()) {
        return;
    }
    const auto state = m_status.state();
    if (m_stopped_cell && (state == activity::idle || m_status.cell() != *m_stopped_cell)) {
        m_steps = {};
    } else if (clock::now() >= m_next_step) {
        const auto step = m_steps.front();
        m_steps = m_steps.subspan(1);
        m_next_step = clock::now() + step.then_wait;
        // A pool's worker gets over an interrupt, and its later death would be news.
        m_end_expected |=
            step.signal != SIGINT || m_identity.role == "process" || m_identity.role == "rank";
        os::signal_group(m_identity.pid, step.signal);
    }
}

} // namespace xspawn::workers
