#include "launch/agent.hpp"

#include "extract/line_map.hpp"
#include "launch/engine.hpp"
#include "launch/placement.hpp"
#include "launch/rank_process.hpp"
#include "os/files.hpp"
#include "os/network.hpp"

#include <fmt/format.h>

namespace xspawn::launch {
namespace {

using namespace std::chrono_literals;
using supervise::clock;

class agent {
public:
    agent(const job& work, std::string python, contact supervisor)
        : m_job(work), m_plan(work.plan()), m_python(std::move(python)),
          m_supervisor(std::move(supervisor)), m_channel(m_supervisor),
          m_seat(engine_named(m_plan.engine).seat_of(m_plan, os::own_environment())),
          m_address(os::address_towards(m_supervisor.address)) {}

    int run() {
        greet();
        while (!m_orders.contains("go") && !is_to_stop()) {
            exchange();
            beat();
        }
        try {
            if (!is_to_stop()) {
                run_rank();
            }
        } catch (const std::system_error& error) {
            diagnose::failure what;
            what.error = {"OSError", error.what()};
            m_status["failure"] = what;
        }
        if (m_signal != 0) {
            m_status["signal"] = m_signal;
        }
        send_status("end");
        const auto ended = clock::now();
        while (!m_orders.value("dismiss", false) && (m_signal == 0 || clock::now() - ended < 1s)) {
            exchange();
        }
        // torchrun restarts a host's ranks only if one of its own has failed.
        const bool must_restart = engine_named(m_plan.engine).is_elastic() && is_to_stop();
        const bool has_succeeded =
            m_status.value("returned", false) && !m_status.contains("failure");
        return has_succeeded && !must_restart ? 0 : 1;
    }

private:
    bool is_to_stop() const { return m_signal != 0 || m_orders.value("stop", false); }
    bool is_helper() const { return m_seat.rank >= m_plan.world(); }

    void greet() {
        if (m_seat.rank == 0 && m_plan.has_ranks && !engine_named(m_plan.engine).is_elastic()) {
            m_listener = os::listen_on(m_address);
        }
        m_channel.send({{"op", "hello"},
                        {"rank", m_seat.rank},
                        {"world", m_seat.world},
                        {"host", fmt::format("{} ({})", os::host_name(), m_address)},
                        {"address", m_address},
                        {"port", m_listener.port}});
    }

    void exchange(int also = -1) {
        const bool is_idle = m_channel.flush();
        for (auto wait = is_idle ? 25ms : 1ms; auto orders = m_channel.receive(wait, also);
             wait = 0ms) {
            m_orders.update(*orders);
            m_heard_at = clock::now();
        }
        if (const int signal = os::take_signal(); signal != 0 && !m_orders.value("stop", false)) {
            m_signal = signal;
        }
        if (clock::now() - m_heard_at > std::chrono::duration<double>(m_plan.lost_after)) {
            throw std::runtime_error(fmt::format(
                "no word from the job's supervisor at {}:{}. It has ended, or this host cannot "
                "reach it: launch with an `address` that it can reach.",
                m_supervisor.address, m_supervisor.port));
        }
    }

    void beat() {
        const std::chrono::duration<double> pace(std::min(0.5, m_plan.hang_after / 8));
        if (clock::now() - m_told_at >= pace && m_channel.flush()) {
            if (m_rank) {
                m_status["row"] = m_rank->inspect(m_orders.value("insists", false));
            }
            send_status("status");
        }
    }

    void send_status(const char* op) {
        m_told_at = clock::now();
        auto status = m_status;
        status["op"] = op;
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
        if (const auto& go = m_orders["go"]; m_plan.has_ranks && !go.empty() && !is_helper()) {
            auto own = rank_variables({go.at("hosts"), go.at("address"), go.at("port"), m_plan.id,
                                       m_orders["attempt"], m_plan.max_restarts},
                                      m_seat.rank, all);
            own.merge(all);
            all = std::move(own);
            if (m_plan.kind == "command") {
                all["TORCHELASTIC_USE_AGENT_STORE"] = "False";
            }
        }
        // torchrun counts on each host apart, and ranks need one number to keep attempts apart.
        if (m_plan.has_ranks) {
            all["TORCHELASTIC_RESTART_COUNT"] = m_orders["attempt"].dump();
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
                       is_helper() ? "scheduler" : fmt::format("rank {}", m_seat.rank), variables(),
                       m_listener.socket.get());
        m_listener.socket.close();
        while (!m_rank->has_ended()) {
            exchange(m_rank->output().bell());
            if (is_to_stop()) {
                m_rank->stop();
            } else if (m_orders.value("release", false)) {
                m_rank->release();
            }
            m_rank->poll();
            forward_output();
            note_changes();
            beat();
        }
        m_status["row"] = m_rank->inspect(false);
        send_result();
        m_rank.reset();
    }

    void note_changes() {
        auto news = m_rank->failure();
        for (auto& what : news) {
            // Hosts share no monotonic clock.
            const std::chrono::nanoseconds now = clock::now().time_since_epoch();
            what["time"] = what["time"].get<std::int64_t>() - now.count() +
                           static_cast<std::int64_t>(wall_time() * 1e9);
        }
        // MindSpore's scheduler exits inside init().
        if (is_helper() && news.contains("failure") && news["failure"].value("exit_code", 1) == 0) {
            news.erase("failure");
        }
        news["returned"] = m_rank->has_returned();
        const bool is_urgent = news["returned"] != m_status.value("returned", false) ||
                               news.contains("failure") != m_status.contains("failure");
        m_status.update(news);
        if (is_urgent) {
            send_status("status");
        }
    }

    void send_output(const std::string& type, json content) {
        m_channel.send({{"op", "output"}, {"type", type}, {"content", std::move(content)}});
    }

    void forward_output() {
        for (auto& [cell, type, content] : m_rank->output().take()) {
            if (content.value("metadata", json::object()).contains(relay::live_mark)) {
                m_status["bars"] = content["data"].value("text/plain", "");
                continue;
            }
            if (type == "stream") {
                content["text"] = extract::name_cells(content["text"], m_job.folder());
            }
            send_output(type, std::move(content));
        }
    }

    void send_result() {
        constexpr std::size_t block = std::size_t{1} << 20U;
        std::size_t size = 0;
        while (true) {
            while (!m_channel.flush()) {
                exchange();
            }
            auto bytes = os::read_part(m_rank->result_file(), size, block);
            if (bytes.empty()) {
                break;
            }
            size += bytes.size();
            m_channel.send({{"op", "result"}, {"bytes", std::move(bytes)}});
        }
        m_status["result_size"] = size;
    }

    const job& m_job;
    const manifest& m_plan;
    std::string m_python;
    contact m_supervisor;
    agent_end m_channel;
    seat m_seat;
    std::string m_address;
    os::listener m_listener;
    std::optional<rank_process> m_rank;
    json m_orders = json::object();
    json m_status = json::object();
    int m_signal = 0;
    clock::time_point m_heard_at = clock::now();
    clock::time_point m_told_at = clock::now();
};

} // namespace

int run_agent(const job& work, const std::string& python) {
    os::catch_signals({SIGTERM, SIGINT, SIGHUP});
    const auto known = work.read("contact.json");
    if (known.empty()) {
        throw std::runtime_error("job " + work.plan().id + " is not running");
    }
    return agent(work, python, known.get<contact>()).run();
}

} // namespace xspawn::launch
