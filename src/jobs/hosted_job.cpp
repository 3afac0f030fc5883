#include "jobs/hosted_job.hpp"

#include "jobs/keeper.hpp"
#include "os/network.hpp"
#include "os/platform.hpp"
#include "os/program.hpp"
#include "workers/sweep.hpp"

namespace xspawn::jobs {
namespace {

std::optional<std::string> content_if_unsaved(const patient_file* file) {
    return file != nullptr && file->size_held() > 0 ? std::optional(file->content()) : std::nullopt;
}

} // namespace

// The relay's thread writes the journal.
struct hosted_job::shared_writer {
    explicit shared_writer(const job& work) : writer(work) {
        // While any file is open for writing, a fork must search for Python's files to flush them.
        writer.journal().file().close();
    }

    int start_keeper(const os::command& program, relay::cell_id cell, const relay::bequest& left);

    std::mutex mutex;
    job_writer writer;
    // These are for a keeper.
    os::descriptor lock;
    std::vector<std::pair<int, os::descriptor>> ranks;
    os::descriptor keepers_socket;
    std::atomic<bool> is_handed_over = false;
};

int hosted_job::shared_writer::start_keeper(const os::command& program, relay::cell_id cell,
                                            const relay::bequest& left) {
    const std::scoped_lock guard(mutex);
    const auto is_left = [&](const auto& rank) {
        return std::ranges::count(left.workers, rank.first, &relay::bequeathed_worker::id) > 0;
    };
    if (ranks.empty() || !std::ranges::all_of(ranks, is_left)) {
        return 0; // The ranks are only just starting.
    }
    auto sockets = os::make_packet_sockets();
    const auto null = os::open_null();
    auto command = program;
    command.fds = {null.get(), null.get(), null.get(), sockets.far.get()};
    const int pid = os::spawn(command);
    sockets.far.close();
    std::vector fds{lock.get(), left.requests};
    fds.insert(fds.end(), left.locks.begin(), left.locks.end());
    bool is_heard = tell(
        sockets.near.get(),
        to_keeper::run(os::own_pid(), left.marker, cell, left.most_workers, left.workers.size()),
        fds);
    for (const auto& each : left.workers) {
        const auto rank = std::ranges::find(ranks, each.id, &std::pair<int, os::descriptor>::first);
        fds = each.fds;
        if (rank != ranks.end()) {
            fds.push_back(rank->second.get());
        }
        const int number = rank == ranks.end() ? -1 : static_cast<int>(rank - ranks.begin());
        is_heard &= tell(sockets.near.get(), to_keeper::worker(each, number), fds);
    }
    keepers_socket = std::move(sockets.near);
    is_handed_over = is_heard;
    return is_heard ? pid : 0;
}

hosted_job::hosted_job(manifest plan, relay::event_loop& loop, relay::cell_id cell, fs::path parent)
    : m_draft(std::move(parent)), m_job(m_draft->keep(std::move(plan), m_lock)), m_loop(loop),
      m_cell(cell), m_shared(std::make_shared<shared_writer>(m_job)) {
    record_output();
}

hosted_job::hosted_job(job work, os::descriptor lock, relay::event_loop& loop, relay::cell_id cell)
    : m_lock(std::move(lock)), m_job(std::move(work)), m_loop(loop), m_cell(cell),
      m_shared(std::make_shared<shared_writer>(m_job)) {
    record_output();
}

void hosted_job::record_output() {
    const auto name = m_job.plan().label();
    if (!name.empty()) {
        m_loop.belong_to(m_cell, name, m_job.plan().in_background);
    }
    const auto record = [shared = m_shared, prefix = name + "/"](const relay::speaker& who,
                                                                 const std::string& type,
                                                                 const json& content) {
        const auto label = who.label.substr(who.label.starts_with(prefix) ? prefix.size() : 0);
        const std::scoped_lock lock(shared->mutex);
        shared->writer.journal().append({relay::rank_in(label), label, type, content});
    };
    m_loop.record_with(m_cell, record, recorded_run());
}

void hosted_job::name_keeper(const fs::path& program) {
    if (!os::this_platform.has_jobs) {
        return;
    }
    m_shared->lock = os::duplicate(m_lock.get());
    os::command command{
        {program.string(), "keep", m_job.folder().string()}, os::own_environment(), {}, true, true};
    command.variables.erase(session_variable);
    m_loop.name_heir(m_cell, [shared = m_shared, command, cell = m_cell](const auto& left) {
        return shared->start_keeper(command, cell, left);
    });
    m_has_keeper = true;
}

void hosted_job::begin_attempt(const std::vector<std::pair<int, int>>& ranks) {
    const std::scoped_lock lock(m_shared->mutex);
    m_shared->ranks.clear();
    for (int number = 0; const auto& [id, socket] : ranks) {
        m_shared->writer.begin_result(number++);
        if (m_has_keeper) {
            m_shared->ranks.emplace_back(id, os::duplicate(socket));
        }
    }
}

bool hosted_job::is_handed_over() const {
    return m_shared->is_handed_over;
}

void hosted_job::describe(const ranks::monitor& view, bool at_once) {
    const std::scoped_lock lock(m_shared->mutex);
    if (!is_handed_over() && (at_once || steady_time() - m_described_at >= 0.5)) {
        m_described_at = steady_time();
        const std::vector hosts(view.samples.size(), os::host_name() + " (kernel)");
        m_shared->writer.describe(overview_of(view.seen, view.samples, hosts));
    }
}

void hosted_job::describe_map(const std::string& progress) {
    const std::scoped_lock lock(m_shared->mutex);
    m_shared->writer.describe({{"progress", progress}});
}

void hosted_job::keep_result(int rank, std::string_view bytes) {
    const std::scoped_lock lock(m_shared->mutex);
    m_shared->writer.add_to_result(rank, bytes);
}

void hosted_job::conclude(outcome ended) {
    if (m_has_keeper) {
        m_loop.name_heir(m_cell, {});
    }
    m_loop.record_with(m_cell, {}, recorded_run());
    const std::scoped_lock lock(m_shared->mutex);
    if (!is_handed_over()) {
        m_shared->writer.conclude(std::move(ended));
    }
    m_shared->ranks.clear();
    m_shared->keepers_socket.close();
    m_shared->lock.close();
    m_lock.close();
}

bool hosted_job::catch_up() {
    const std::scoped_lock lock(m_shared->mutex);
    return is_handed_over() || m_shared->writer.catch_up();
}

std::optional<std::string> hosted_job::unsaved_result(int rank) const {
    const std::scoped_lock lock(m_shared->mutex);
    return content_if_unsaved(m_shared->writer.result_of(rank));
}

std::optional<std::string> hosted_job::unsaved_journal() const {
    const std::scoped_lock lock(m_shared->mutex);
    return content_if_unsaved(&m_shared->writer.journal().file());
}

} // namespace xspawn::jobs
