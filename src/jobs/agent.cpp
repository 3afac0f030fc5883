#include "jobs/agent.hpp"

#include "extract/line_map.hpp"
#include "jobs/channel.hpp"
#include "jobs/engine.hpp"
#include "jobs/messages.hpp"
#include "jobs/rank_process.hpp"
#include "os/files.hpp"
#include "os/network.hpp"

#include <fmt/format.h>

namespace xspawn::jobs {
namespace {

using namespace std::chrono_literals;
using workers::clock;

constexpr std::size_t block = std::size_t{1} << 20U; // Of a result's bytes, in one message.

class agent {
public:
    agent(const job& work, std::string python, contact supervisor)
        : m_job(work), m_plan(work.plan()), m_python(std::move(python)),
          m_supervisor(std::move(supervisor)), m_channel(m_supervisor),
          m_position(engine_named(m_plan.engine).position_of(m_plan, os::own_environment())),
          m_address(os::address_towards(m_supervisor.address)) {}

    int run() {
        greet();
        while (!m_orders.go && !is_to_stop()) {
            exchange();
            beat();
        }
        try {
            if (!is_to_stop()) {
                run_rank();
            }
        } catch (const std::system_error& error) {
            m_state.failure = {.error = diagnose::trace{"OSError", error.what()}};
        }
        m_state.signal = m_signal;
        m_state.has_ended = true;
        send_status();
        const auto ended = clock::now();
        while (!m_orders.dismiss && (m_signal == 0 || clock::now() - ended < 1s)) {
            exchange();
        }
        // torchrun restarts a host's ranks only if one of its own has failed.
        const bool must_restart = engine_named(m_plan.engine).is_elastic() && is_to_stop();
        const bool has_succeeded = m_state.has_returned && !m_state.failure;
        return has_succeeded && !must_restart ? 0 : 1;
    }

private:
    bool is_to_stop() const { return m_signal != 0 || m_orders.stop; }
    bool is_helper() const { return m_position.rank >= m_plan.world(); }

    void greet() {
        if (m_position.rank == 0 && m_plan.has_ranks && !engine_named(m_plan.engine).is_elastic()) {
            m_listener = os::listen_on(m_address);
        }
        m_channel.send(from_agent::hello({m_position.rank, m_position.world,
                                          fmt::format("{} ({})", os::host_name(), m_address),
                                          m_address, m_listener.port}));
    }

    void exchange(int also = -1) {
        const bool is_idle = m_channel.flush();
        for (auto wait = is_idle ? 25ms : 1ms; auto next = m_channel.receive(wait, also);
             wait = 0ms) {
            next->get_to(m_orders);
            m_heard_at = clock::now();
        }
        if (const int signal = os::take_signal(); signal != 0 && !m_orders.stop) {
            heed(signal);
        }
        if (clock::now() - m_heard_at > std::chrono::duration<double>(m_plan.lost_after)) {
            throw std::runtime_error(fmt::format(
                "no word from the job's supervisor at {}:{}. It has ended, or this host cannot "
                "reach it: launch with an `address` that it can reach.",
                m_supervisor.address, m_supervisor.port));
        }
    }

    // Slurm warns with the first two, and gives time after SIGTERM too.
    void heed(int signal) {
        const bool is_users = signal == os::sigusr1 || signal == os::sigusr2;
        if (is_users && m_rank) {
            m_rank->signal(signal);
        }
        if (signal == SIGTERM && m_rank && engine_named(m_plan.engine).gives_notice()) {
            m_state.has_notice = true; // It has signalled the rank too.
        }
        if (m_plan.grace > 0 && m_rank && (is_users || signal == SIGTERM)) {
            m_state.is_warned = true;
            send_status();
        } else if (!is_users) {
            m_signal = signal;
        }
    }

    void beat() {
        const std::chrono::duration<double> pace(std::min(0.5, m_plan.hang_after / 8));
        if (clock::now() - m_told_at >= pace && m_channel.flush()) {
            if (m_rank) {
                m_state.row = m_rank->inspect(m_orders.insists);
            }
            send_status();
        }
    }

    void send_status() {
        m_told_at = clock::now();
        auto status = from_agent::status(m_state, m_bars, m_result_size);
        move_to_supervisor(status);
        m_channel.send(std::move(status));
    }

    // The supervisor reads the source of frames from its own copy of the folder.
    void move_to_supervisor(json& value) const {
        const auto own = m_job.folder().string();
        if (value.is_string() && value.get_ref<std::string&>().starts_with(own)) {
            value = m_supervisor.folder + value.get<std::string>().substr(own.size());
        } else if (value.is_structured()) {
            for (auto& part : value) {
                move_to_supervisor(part);
            }
        }
    }

    os::environment variables() const {
        auto all = variables_for(m_plan);
        if (m_plan.has_ranks && !m_orders.go->hosts.empty() && !is_helper()) {
            auto own = ranks::rank_variables(*m_orders.go, m_position.rank, all);
            own.merge(all);
            all = std::move(own);
            if (m_plan.kind == "command") {
                all["TORCHELASTIC_USE_AGENT_STORE"] = "False";
            }
        }
        // torchrun counts on each host apart, and ranks need one number to keep attempts apart.
        if (m_plan.has_ranks) {
            all["TORCHELASTIC_RESTART_COUNT"] = std::to_string(m_orders.go->attempt);
        }
        // gloo would take the address that the host's name has, which is often loopback.
        if (const auto device = os::interface_of(m_address); m_plan.has_ranks && !device.empty()) {
            all.try_emplace("GLOO_SOCKET_IFNAME", device);
        }
        return all;
    }

    void run_rank() {
        if (std::error_code error; fs::current_path(m_plan.directory, error), error) {
            send_output(
                "stream",
                {{"name", "stderr"},
                 {"text",
                  fmt::format("xspawn: {} has no folder {}; this rank runs in {}.\n",
                              os::host_name(), m_plan.directory, fs::current_path().string())}});
        }
        if (m_plan.kind == "command") {
            m_listener.socket.close(); // It opens the store in its own way.
        }
        m_rank.emplace(m_job, m_python,
                       is_helper() ? "scheduler" : fmt::format("rank {}", m_position.rank),
                       variables(), m_listener.socket.get());
        m_listener.socket.close();
        while (!m_rank->state().has_ended) {
            exchange(m_rank->output().bell());
            if (is_to_stop() && (!m_state.has_notice || m_orders.stops_gently)) {
                m_rank->stop(m_orders.stops_gently);
            }
            if (m_position.rank < std::ssize(m_orders.stop_at)) {
                m_rank->wind_down(m_orders.stop_at[m_position.rank]);
            }
            if (m_orders.release) {
                m_rank->release();
            }
            m_rank->poll();
            for (const auto& [id, bytes] :
                 m_rank->peeks().exchange(m_orders.peeks, m_position.rank)) {
                m_channel.send(from_agent::peeked(id, bytes));
            }
            forward_items();
            forward_output();
            note_changes();
            beat();
        }
        m_state.row = m_rank->inspect(false);
        send_result();
        m_rank.reset();
    }

    void note_changes() {
        auto news = m_rank->state();
        for (auto* what : {&news.failure, &news.unwinding}) {
            if (*what) { // Hosts share no monotonic clock.
                (*what)->time += static_cast<std::int64_t>((wall_time() - steady_time()) * 1e9);
            }
        }
        // MindSpore's scheduler exits inside init().
        if (is_helper() && news.failure && news.failure->exit_code == 0) {
            news.failure.reset();
        }
        const bool is_urgent = news.has_returned != m_state.has_returned ||
                               news.questions != m_state.questions ||
                               news.failure.has_value() != m_state.failure.has_value();
        m_state = {m_state.row,    news.has_returned, false,
                   news.failure,   news.unwinding,    0,
                   news.questions, m_state.is_warned, m_state.has_notice};
        if (is_urgent) {
            send_status();
        }
    }

    void send_output(const std::string& type, const json& content) {
        m_channel.send(from_agent::output(type, content));
    }

    void forward_output() {
        for (auto& [cell, type, content] : m_rank->output().take()) {
            if (const auto sort = content.value("metadata", json::object());
                sort.contains(relay::live_mark)) {
                m_bars = sort[relay::live_mark] == "bars" ? content["data"].value("text/plain", "")
                                                          : m_bars;
                continue;
            }
            if (type == "stream") {
                content["text"] = extract::name_cells(content["text"], m_job.folder());
            }
            send_output(type, content);
        }
    }

    void forward_items() {
        for (const std::string_view packet : m_rank->take_map_packets()) {
            if (packet.starts_with('R')) {
                for (std::size_t at = 1; at < packet.size(); at += block) {
                    m_channel.send(from_agent::records(std::string(packet.substr(at, block)),
                                                       at + block >= packet.size()));
                }
            } else if (const auto fields = json::parse(packet); fields.contains("claim")) {
                m_channel.send(from_agent::claim(++m_claims, fields.at("claim")));
            } else {
                m_channel.send(from_agent::oldest(
                    fields.at("oldest").get<std::optional<ranks::oldest_item>>()));
            }
        }
        if (m_orders.grant.number > m_grants) {
            m_grants = m_orders.grant.number;
            m_rank->grant(m_orders.grant.indexes);
        }
    }

    void send_result() {
        std::size_t size = 0;
        while (true) {
            while (!m_channel.flush()) {
                exchange();
            }
            const auto bytes = m_rank->part_of_result(size, block);
            if (bytes.empty()) {
                break;
            }
            size += bytes.size();
            m_channel.send(from_agent::result(bytes));
        }
        m_result_size = size;
    }

    const job& m_job;
    const manifest& m_plan;
    std::string m_python;
    contact m_supervisor;
    agent_end m_channel;
    rank_position m_position;
    std::string m_address;
    os::listener m_listener;
    std::optional<rank_process> m_rank;
    orders m_orders;
    ranks::rank_state m_state;
    std::string m_bars;
    std::size_t m_result_size = 0;
    int m_claims = 0;
    int m_grants = 0;
    int m_signal = 0;
    clock::time_point m_heard_at = clock::now();
    clock::time_point m_told_at = clock::now();
};

} // namespace

int run_agent(const job& work, const std::string& python) {
    os::catch_signals({SIGTERM, SIGINT, os::sighup, os::sigusr1, os::sigusr2});
    const auto known = work.read("contact.json");
    if (known.empty()) {
        throw std::runtime_error("job " + work.plan().id + " is not running");
    }
    return agent(work, python, known.get<contact>()).run();
}

} // namespace xspawn::jobs
