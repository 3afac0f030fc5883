#include "jobs/keeper.hpp"

#include "jobs/hosted_job.hpp"
#include "os/files.hpp"
#include "os/program.hpp"
#include "os/survey.hpp"
#include "workers/sweep.hpp"

#include <thread>

namespace xspawn::jobs {
namespace {

using namespace std::chrono_literals;

constexpr int kernels_socket = 3;

// The cell has gone with the kernel. The journal gets the output by itself.
struct nowhere final : relay::sink {
    void publish(relay::cell_id /*cell*/, const std::string& /*type*/, json /*content*/) override {}
    void continue_cell(relay::cell_id /*earlier*/, relay::cell_id /*later*/) override {}
};

bool has_ended(const std::optional<os::process_facts>& process) {
    const auto now = process ? os::facts_of(process->pid) : std::nullopt;
    return !now || now->has_ended || now->started != process->started;
}

received next_message() {
    auto message = hear(kernels_socket);
    if (!message) {
        throw std::runtime_error("the kernel ended before it had handed the run over");
    }
    return std::move(*message);
}

class keeper {
public:
    keeper(const job& work, received order)
        : m_job(work), m_order(std::move(order)),
          m_loop(m_sink, std::get<1>(to_keeper::run.read(m_order.fields))),
          m_ranks(static_cast<std::size_t>(work.plan().nprocs)) {
        const auto [kernel, marker, cell, most_workers, count] =
            to_keeper::run.read(m_order.fields);
        m_kernel = os::facts_of(kernel);
        m_cell = cell;
        m_loop.connect()(relay::request::open,
                         (os::own_program().parent_path() / workers::guardian_name).string());
        m_loop.connect()(relay::request::configure, false, 0, most_workers);
        std::vector<received> bequeathed;
        std::generate_n(std::back_inserter(bequeathed), count, next_message);
        os::wait_readable(kernels_socket, 1s); // A kernel that holds the GIL cannot close it.
        m_hosted.emplace(work, std::move(m_order.fds.at(0)), m_loop, cell);
        for (auto& each : bequeathed) {
            adopt(each);
        }
    }

    void run() {
        const auto& plan = m_job.plan();
        relay::worker_ids ids;
        std::vector<std::string> labels;
        for (const auto& each : m_ranks) {
            labels.push_back("rank " + std::to_string(ids.size()));
            ids.push_back(each.id);
        }
        ranks::monitor view(m_loop.connect(), m_cell, ids, labels, plan.hang_after, false,
                            plan.label());
        ranks::local_attempt attempt(view, 0, INFINITY, plan.grace);
        attempt.meet(hear_ranks());
        attempt.ask_to_stop(plan.grace);
        if (m_agreed > 0) {
            attempt.keep_agreement(m_agreed);
        }
        std::optional<outcome> ended;
        while (!(ended = attempt.advance(hear_ranks()))) {
            attend(attempt);
            m_hosted->describe(view, false);
            std::this_thread::sleep_for(10ms);
        }
        m_loop.end_cell();
        m_hosted->describe(view, true);
        m_hosted->conclude(*ended);
    }

private:
    struct rank {
        int id = 0;
        std::optional<os::process_facts> process;
        os::descriptor socket;
        bool has_returned = false;
    };

    void adopt(received& message) {
        const auto [who, number] = to_keeper::worker.read(message.fields);
        if (number >= 0) {
            m_ranks.at(static_cast<std::size_t>(number)) = {
                who.id, os::facts_of(who.identity.pid), std::move(message.fds.back()),
                os::read_part(m_job.result_of(number), 0, 1) == "+"};
            const workers::status_page status(message.fds.at(3).get());
            m_agreed = std::max(m_agreed, status.stop_at().load());
        }
        m_loop.adopt(who, m_cell, std::move(message.fds));
    }

    // By rank: whether it has returned, and whether it has ended.
    std::vector<std::pair<bool, bool>> hear_ranks() {
        std::vector<std::pair<bool, bool>> news;
        for (auto& each : m_ranks) {
            const bool is_gone = has_ended(each.process); // First, so that its last word is heard.
            if (os::packet result; each.socket && os::wait_readable(each.socket.get(), 0ms) &&
                                   os::collect(each.socket.get(), result) && !result.data.empty()) {
                m_hosted->keep_result(static_cast<int>(news.size()), result.data);
                each.has_returned = result.data.starts_with('+');
            }
            news.emplace_back(each.has_returned, is_gone);
        }
        return news;
    }

    void attend(ranks::local_attempt& attempt) {
        if (const auto grace = m_job.asked_grace()) {
            attempt.ask_to_stop(*grace);
        }
        // While the kernel lives, its own requests come on that socket too.
        if (m_order.fds.at(1) && has_ended(m_kernel)) {
            m_loop.serve_also(std::move(m_order.fds.at(1)));
        }
        for (auto& each : m_ranks) {
            if (each.socket && attempt.releases()) {
                os::shut_down(each.socket.get());
                each.socket.close();
            }
        }
    }

    const job& m_job;
    received m_order;
    nowhere m_sink;
    relay::event_loop m_loop;
    std::vector<rank> m_ranks;
    std::optional<hosted_job> m_hosted;
    std::optional<os::process_facts> m_kernel;
    relay::cell_id m_cell = 0;
    std::int64_t m_agreed = 0; // The question at which the kernel has told the ranks to stop.
};

} // namespace

void keep_job(const job& work) {
    os::ignore_signal(os::sighup);
    keeper(work, next_message()).run();
}

} // namespace xspawn::jobs
