// These use real processes and signals.

#include "os/mapping.hpp"
#include "os/packet.hpp"
#include "support.hpp"
#include "workers/freshness.hpp"
#include "workers/sweep.hpp"
#include "workers/worker.hpp"
#include "workers/workspace.hpp"

#include <thread>

namespace xspawn::workers {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A shell script that has printed its first line, and whose descendants hold `output` open.
struct script {
    explicit script(const std::string& text, os::environment variables = {}) {
        auto pipe = os::make_pipe();
        variables["PATH"] = "/usr/bin:/bin";
        pid = os::spawn({{"/bin/sh", "-c", text}, variables, {0, pipe.write.get(), 2}});
        output = std::move(pipe.read);
        os::wait_readable(output.get(), 10s);
        os::read_available(output.get(), first_line);
    }
    script(const script&) = delete;
    script& operator=(const script&) = delete;
    ~script() { os::kill_and_reap(pid); }

    bool has_all_ended() {
        return os::wait_readable(output.get(), 10s) &&
               !os::read_available(output.get(), first_line);
    }

    int pid;
    os::descriptor output;
    std::string first_line;
};

worker watch(const script& child) {
    static const diagnose::fork_frames forks;
    return {{child.pid, "rank 0", "process", ""}, status_page::make_file().get(), {}, forks};
}

void await_end(worker& watched) {
    for (int tries = 0; tries < 2000 && watched.is_alive(); ++tries) {
        watched.continue_stop();
        watched.observe(true);
        std::this_thread::sleep_for(5ms);
    }
}

TEST(spawn, tells_not_starting_from_crashing) {
    EXPECT_THAT(
        [] { os::spawn({{"/no/such/program"}, {}, {}}); },
        testing::ThrowsMessage<std::system_error>(HasSubstr("cannot run /no/such/program")));
}

TEST(worker, reads_an_exit_code_without_reaping) {
    const script child("echo; sleep 0.1; exit 3");
    auto watched = watch(child);
    await_end(watched);
    EXPECT_EQ(watched.failure(false).value().exit_code, 3);
    EXPECT_TRUE(os::facts_of(child.pid));
}

TEST(worker, that_ignores_sigterm_is_killed_and_is_no_failure) {
    script child("trap '' TERM; echo; sleep 60");
    auto watched = watch(child);
    watched.stop(shutdown_steps, std::nullopt);
    await_end(watched);
    EXPECT_TRUE(child.has_all_ended());
    EXPECT_FALSE(watched.failure(true));
}

TEST(workspace, ends_its_own_descendants_and_no_others) {
    std::optional<workspace> session(XSPAWN_GUARDIAN);
    const auto folders = session->value_folders();
    script escaped("(setsid sh -c 'echo; exec sleep 60' &)", {{session_variable, session->id()}});
    script unmarked("env -i sleep 60 & echo; wait");
    const script stranger("echo; exec sleep 60", {{session_variable, session->id() + "0"}});
    session->guard(unmarked.pid);
    workspace::remove_abandoned();
    EXPECT_EQ(fs::status(session->folder()).permissions(), fs::perms::owner_all);
    session.reset();
    EXPECT_TRUE(escaped.has_all_ended());
    EXPECT_TRUE(unmarked.has_all_ended());
    EXPECT_FALSE(os::try_reap(stranger.pid));
    EXPECT_THAT(folders, Each(testing::Truly([](const auto& path) { return !fs::exists(path); })));
}

TEST(packets, of_any_size_arrive_whole_with_their_descriptors) {
    auto ends = os::make_packet_sockets();
    const auto pipe = os::make_pipe();
    for (const std::size_t size : {0, 65'536, 65'537, 5'000'000}) {
        const auto data = std::string(size, 'x');
        ASSERT_TRUE(os::deliver(ends.near.get(), data, std::array{pipe.read.get()}));
        os::packet packet;
        ASSERT_TRUE(os::collect(ends.far.get(), packet));
        EXPECT_EQ(packet.data, data);
        ASSERT_EQ(packet.fds.size(), 1);
        EXPECT_EQ(os::identity_of(packet.fds[0].get()), os::identity_of(pipe.read.get()));
    }
    ends.far.close();
    EXPECT_FALSE(os::deliver(ends.near.get(), "x"));
}

using freshness = in_folder;

TEST_F(freshness, allows_only_changes_that_no_import_has_read) {
    template_origin made{
        {"python"}, os::inherited_traits(), {{"A", "1"}}, {{"A", "1"}, {"KMP", "x"}}};
    const auto verdict = [&](os::environment variables) {
        return mismatch(made, {{"python"}, std::move(variables), {}});
    };
    EXPECT_EQ(verdict({{"A", "1"}, {"KMP", "x"}, {"RANK", "3"}}), "");
    EXPECT_THAT(verdict({{"A", "1"}, {"OMP_NUM_THREADS", "1"}}), HasSubstr("OMP_NUM_THREADS"));
    EXPECT_THAT(verdict({}), HasSubstr("variable A"));

    made.packages = {"numpy"};
    const conditions wanted{{}, {}, {folder()}};
    EXPECT_EQ(shadowing(made, wanted), "");
    os::write_file(folder() / "numpy.py", "");
    EXPECT_THAT(shadowing(made, wanted), HasSubstr("numpy"));
}

#if defined(__linux__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST(heap, tells_a_block_from_other_numbers) {
    const std::vector<char> block(5000);
    const auto address = reinterpret_cast<std::uintptr_t>(block.data());
    EXPECT_TRUE(os::is_heap_block(address));
    for (const std::uintptr_t other : {address + 8, address + 64, 16UL, 1UL << 33, ~15UL}) {
        EXPECT_FALSE(os::is_heap_block(other)) << other;
    }
}
#endif

} // namespace
} // namespace xspawn::workers
