#include "base/style.hpp"
#include "jobs/agent_table.hpp"
#include "jobs/journal.hpp"
#include "os/files.hpp"
#include "support.hpp"

namespace xspawn::jobs {
namespace {

using namespace ranks;
using testing::AllOf;
using journals = in_folder;

TEST_F(journals, open_when_cut_at_any_byte) {
    const auto path = folder() / "journal";
    {
        journal_writer writer(path);
        for (int rank = 0; rank < 3; ++rank) {
            writer.append({rank, "rank", "stream", {{"text", "é\n\"\xff"}}});
        }
    }
    const auto whole = os::read_file(path);
    for (std::size_t size = 0; size <= whole.size(); ++size) {
        const auto part = whole.substr(0, size);
        os::write_file(path, part);
        journal_reader reader(path);
        const auto before = reader.read();
        EXPECT_EQ(std::ssize(before), std::max(std::ranges::count(part, '\n') - 1, 0L));
        os::write_file(path, whole);
        EXPECT_EQ(before.size() + reader.read().size(), 3);
    }
}

TEST_F(journals, pass_over_damage_and_refuse_a_later_format) {
    const auto path = folder() / "journal";
    os::write_file(path, std::string("{\"version\":1}\n{\"rank\":\0\n7\n{\"rank\":[]}\n", 38) +
                             R"({"rank":0,"label":"","type":"stream","content":{}})" + "\n");
    EXPECT_EQ(journal_reader(path).read().size(), 1);
    os::write_file(path, "{\"version\":2}\n");
    EXPECT_THROW(journal_reader(path).read(), std::runtime_error);
}

TEST(placement, counts_ranks_by_host_in_any_order) {
    const meeting ranks{{"b", "a", "b"}, "10.0.0.1", 5, "id"};
    auto last = rank_variables(ranks, 2, {});
    EXPECT_EQ(last["LOCAL_RANK"] + last["LOCAL_WORLD_SIZE"] + last["GROUP_RANK"] +
                  last["GROUP_WORLD_SIZE"],
              "1202");
    EXPECT_EQ(last["OMP_NUM_THREADS"], "1");
    EXPECT_FALSE(rank_variables(ranks, 1, {}).contains("OMP_NUM_THREADS"));
    EXPECT_FALSE(rank_variables(ranks, 2, {{"OMP_NUM_THREADS", "4"}}).contains("OMP_NUM_THREADS"));
}

progress::sample at_line(int rank, int line, bool in_collective) {
    diagnose::stack frames{{"<cell>", line, "train", "In[5]"}};
    if (in_collective) {
        frames.push_back({"/lib/python3/torch/distributed/c10d_logger.py", 1, "wrapper"});
        frames.push_back({"/lib/python3/torch/distributed/distributed_c10d.py", 2, "all_reduce"});
    }
    return {"rank " + std::to_string(rank), "", {.state = "working", .frames = frames}};
}

std::string observe_for_a_minute(const std::vector<progress::sample>& samples) {
    progress seen(30);
    std::string said;
    for (int second = 0; second < 60; ++second) {
        said += seen.observe(samples, second);
    }
    return without_colour(said);
}

TEST(progress, tells_of_a_hang_once) {
    auto done = at_line(1, 3, false);
    done.ending = "returned";
    EXPECT_EQ(observe_for_a_minute({at_line(0, 12, true), done, at_line(2, 12, true)}),
              "xspawn: no progress for 30 s: ranks 0, 2 in all_reduce at In[5] line 12; rank 1 has "
              "returned. Nothing has been stopped.\n");
}

TEST(progress, tells_of_a_long_wait_for_a_busy_peer_but_not_of_a_pause) {
    auto busy = at_line(1, 3, false);
    busy.row.has_run = true;
    EXPECT_THAT(observe_for_a_minute({at_line(0, 12, true), busy}),
                AllOf(HasSubstr("waiting for 30 s"), HasSubstr("rank 1 running at In[5] line 3")));
    EXPECT_EQ(observe_for_a_minute({at_line(0, 12, false), busy}), "");
    auto paused = at_line(0, 12, true);
    paused.row.is_debugged = true;
    EXPECT_EQ(observe_for_a_minute({paused}), "");
}

class attempts : public testing::Test {
protected:
    agent_table::entry& arrive(int rank) {
        return *table.admit(std::to_string(rank), {rank, 2, "h", "a", 1}, 0);
    }
    static diagnose::failure raised(const char* type, const char* message, int time) {
        return {"", 1, time, diagnose::trace{type, message}};
    }

    manifest plan{.nprocs = 2};
    agent_table table{plan, 0, 0};
    attempt& one = table.attempt;
};

TEST_F(attempts, start_and_release_the_ranks_together) {
    arrive(0);
    EXPECT_FALSE(table.next_orders().go);
    arrive(1);
    EXPECT_EQ(table.next_orders().go.value().port, 1);
    one.note(0, {.has_returned = true}, 1);
    EXPECT_FALSE(table.next_orders().release);
    one.note(1, {.has_returned = true, .has_ended = true}, 1);
    EXPECT_TRUE(table.next_orders().release);
    one.note(0, {.has_returned = true, .has_ended = true}, 1);
    table.advance(1);
    EXPECT_TRUE(one.is_over());
    EXPECT_EQ(one.conclude().state, "succeeded");
}

TEST_F(attempts, blame_a_peer_that_was_still_unwinding) {
    arrive(0);
    arrive(1);
    one.note(0,
             {.has_ended = true, .failure = raised("RuntimeError", "Connection closed by peer", 1)},
             1);
    table.advance(1.5);
    EXPECT_FALSE(table.next_orders().stop);
    table.advance(2.5);
    EXPECT_TRUE(table.next_orders().stop);
    one.note(1, {.has_ended = true, .unwinding = raised("ValueError", "bad batch", 2)}, 3);
    table.advance(3);
    EXPECT_EQ(one.conclude().rank, 1);
}

TEST_F(attempts, do_not_blame_a_peer_for_what_it_handles_after_its_return) {
    arrive(0);
    arrive(1);
    one.note(0,
             {.has_ended = true, .failure = raised("RuntimeError", "Connection closed by peer", 1)},
             1);
    table.advance(2.5);
    const auto at_exit = raised("ValueError", "flush of closed file", 2);
    one.note(1, {.has_returned = true, .has_ended = true, .unwinding = at_exit}, 3);
    table.advance(3);
    EXPECT_EQ(one.conclude().rank, 0);
}

TEST_F(attempts, take_silence_for_a_lost_host) {
    auto& first = arrive(0);
    arrive(1);
    first.heard_at = 61;
    table.advance(61);
    EXPECT_THAT(one.conclude().headline,
                HasSubstr("rank 1 (pid 0) was lost: nothing has come from h"));
}

} // namespace
} // namespace xspawn::jobs
