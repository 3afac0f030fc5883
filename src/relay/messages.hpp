// All that a process can say to the relay.
#pragma once

#include "base/messages.hpp"
#include "diagnose/curves.hpp"
#include "diagnose/report.hpp"
#include "workers/worker.hpp"

namespace xspawn::relay {

using workers::cell_id;
using worker_ids = std::vector<int>;

struct workspace_info {
    std::string id;
    std::string folder;
    std::vector<std::filesystem::path> value_folders;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(workspace_info, id, folder, value_folders)

struct worker_row {
    int id = 0;
    workers::worker_identity identity;
    cell_id cell = 0;
    std::string state = "starting"; // Or "idle", "working" or "leaving".
    bool busy = false;
    double cpu_seconds = 0;
    std::size_t memory = 0;
    std::size_t output_count = 0;
    bool is_debugged = false;
    // Its answer to the last probe.
    bool has_run = false;
    diagnose::stack frames;
    diagnose::phase_totals totals{};
    std::string wait;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(worker_row, id, identity, cell, state, busy,
                                                cpu_seconds, memory, output_count, is_debugged,
                                                has_run, frames, totals, wait)

// Over the relay's socket, which owners at any depth inherit. Only a reply is waited for.
namespace request {

using std::optional;
using std::string;
using std::vector;
using failures = std::pair<optional<diagnose::failure>, optional<diagnose::failure>>;
using prompt_for = std::tuple<string /*label*/, cell_id, string /*question*/, bool /*is secret*/>;

constexpr message<void()> wake{"wake"};
// Makes the workspace and starts its guardian.
constexpr message<workspace_info(string guardian)> open{"open"};
constexpr message<void(bool labels, std::size_t cap, std::size_t workers)> configure{"configure"};
// Ends the running cell's work. What the cell does from here on has the number in the reply.
constexpr message<cell_id()> interrupt{"interrupt"};
// The host has been asked to end. Cells that have an heir are handed over; see succession.hpp.
constexpr message<bool()> foresee_end{"foresee_end"};
constexpr message<bool()> is_ending{"is_ending"};
// Idle workers are left for their pools to end, so that exit handlers find things in order.
constexpr message<bool()> shut_down{"shut_down"};
// From a process that has no pipe to the relay.
constexpr message<void(cell_id, json event)> post{"post"};
// A fork that crashes can give no more than file names and line numbers.
constexpr message<void(string file, string label, string source)> add_cell{"add_cell"};
// The modules that workers had to import, for templates.
constexpr message<void(vector<string> modules)> learn{"learn"};
constexpr message<vector<string>(std::size_t since)> learned{"learned"};
// That a worker has changed a global. The question forgets it.
constexpr message<void(string name)> mark_changed{"mark_changed"};
constexpr message<bool(string name)> was_changed{"was_changed"};

// See worker_channels.hpp. The failure of a worker that `is_awaited` is not printed.
constexpr message<int(workers::worker_identity, cell_id, bool is_awaited)> enrol{"enrol"};
constexpr message<void(worker_ids, bool is_awaited)> set_awaited{"set_awaited"};
constexpr message<void(int id, int exit_code)> reaped{"reaped"};
constexpr message<void(int id)> forget{"forget"};
constexpr message<bool(int id)> expect_end{"expect_end"};
// Those that are stopped `gently` get KeyboardInterrupt first, unless they handle SIGTERM.
constexpr message<bool(worker_ids, bool gently)> stop{"stop"};
// Sets status_page::stop_at. The reply is how often the rank has asked by then.
constexpr message<std::int64_t(int id, std::int64_t stop_at)> wind_down{"wind_down"};
// For the caller to raise. With `any_exit`, exit code 0 is a failure too.
constexpr message<optional<diagnose::cause>(worker_ids, bool any_exit)> report{"report"};
// Its failure, or else the exception that it was handling when it was last probed.
constexpr message<failures(int id, bool any_exit)> failure{"failure"};

constexpr message<vector<worker_row>()> list{"list"};
// This also probes the workers. If the caller `insists`, a worker that holds the GIL in native code
// is signalled.
constexpr message<vector<worker_row>(worker_ids, bool insists)> inspect{"inspect"};
constexpr message<void(worker_ids, bool by_signal)> probe{"probe"};
constexpr message<bool(worker_ids)> answered{"answered"};
// If it is to be `brief`, a rank that is making progress is shown by one frame.
constexpr message<string(worker_ids, bool brief)> stacks{"stacks"};
// A sentence on what the host and the idle workers hold there; empty if they hold nothing.
constexpr message<string(string uuid)> gpu_holders{"gpu_holders"};
constexpr message<optional<std::tuple<cell_id, string /*text*/, string /*html*/>>()> timeline{
    "timeline"};

// Whether the host has a handler for the prompt signal.
constexpr message<bool(bool attends)> attend{"attend"};
// From a worker's debugger or input(). The reply is what the user typed, or nothing if nobody can
// type.
constexpr message<optional<string>(prompt_for)> prompt{"prompt"};
// If it is `taken`, the host owes an answer.
constexpr message<optional<prompt_for>(bool taken)> waiting_prompt{"waiting_prompt"};
constexpr message<void(optional<string> typed)> answer_prompt{"answer_prompt"};
// From a worker that stands at a breakpoint of the front end's. It comes with a socket, on which
// the worker answers the debug protocol's requests until it goes on.
constexpr message<bool()> offer_debugging{"offer_debugging"};

} // namespace request

// In a process's output pipe, where they keep their place among its text.
namespace event {

using std::string;

// A Jupyter output message.
constexpr message<void(string type, json content)> show{"show"};
// xspawn's own words, which are never labelled or capped.
constexpr message<void(string text)> say{"say"};
// The same, once for each key, when `quorum` processes have sent it.
constexpr message<void(string key, string text, std::size_t quorum)> notice{"notice"};
constexpr message<void(string bar, string text)> bar{"bar"};
// A map's line of progress; see transcript::draw_progress.
constexpr message<void(string map, string text, bool gives_way)> progress{"progress"};
constexpr message<void(double wall_time, diagnose::metric_values, string run, int attempt,
                       std::optional<diagnose::reported_item>)>
    metrics{"metrics"};
// What the process holds on each GPU, by the GPU's UUID.
constexpr message<void(std::map<string, std::size_t> bytes)> gpu_memory{"gpu_memory"};
// Times are monotonic nanoseconds, of the raise.
constexpr message<void(diagnose::trace, std::int64_t time)> error{"error"};
// Where the process has called sys.exit with a code that means a failure.
constexpr message<void(diagnose::stack)> exiting{"exiting"};
// Several workers have been given work for this cell, whether or not they have taken it yet.
constexpr message<void()> crowd{"crowd"};
// The answer to a probe.
constexpr message<void(diagnose::stack, std::optional<diagnose::trace> handling, std::int64_t time,
                       bool has_run, string wait)>
    position{"position"};

} // namespace event

// The refusal of one worker too many.
struct worker_limit : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// One end of the relay's socket. Throws std::runtime_error if the relay refuses or has gone.
struct client {
    int socket = -1;

    template <class Message, class... Arguments>
    Message::reply operator()(Message kind, const Arguments&... arguments) const {
        if constexpr (std::is_void_v<typename Message::reply>) {
            tell(socket, kind(arguments...));
        } else {
            return call(kind(arguments...)).template get<typename Message::reply>();
        }
    }
    json call(json fields, std::vector<int> fds = {}) const {
        auto answered = ask(socket, std::move(fields), std::move(fds));
        // Nothing is ever sent this way, so it is readable only once the relay has closed it.
        if (!answered && !os::wait_readable(socket, {})) {
            throw std::system_error(std::make_error_code(std::errc::too_many_files_open),
                                    "xspawn cannot reach its relay");
        }
        auto reply = std::move(answered).value_or(json{{"error", "the kernel has gone"}});
        if (reply.contains("limit")) {
            throw worker_limit("xspawn: " + reply["limit"].get<std::string>());
        }
        if (reply.contains("error")) {
            throw std::runtime_error("xspawn: " + reply["error"].get<std::string>());
        }
        return std::move(reply["value"]);
    }
};

} // namespace xspawn::relay
