#include "diagnose/style.hpp"
#include "launch/attempt.hpp"
#include "launch/placement.hpp"
#include "support.hpp"

namespace xspawn::launch {
namespace {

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

json row(int rank, int line, bool in_collective, const json& more = json::object()) {
    diagnose::stack frames{{"<cell>", line, "train", "In[5]"}};
    if (in_collective) {
        frames.push_back({"/lib/python3/torch/distributed/c10d_logger.py", 1, "wrapper"});
        frames.push_back({"/lib/python3/torch/distributed/distributed_c10d.py", 2, "all_reduce"});
    }
    json fields{
        {"label", "rank " + std::to_string(rank)}, {"state", "working"}, {"frames", frames}};
    fields.update(more);
    return fields;
}

std::string watch_for_a_minute(const json& rows) {
    rank_watch watch(30);
    std::string said;
    for (int second = 0; second < 60; ++second) {
        said += watch.observe(rows, second);
    }
    return diagnose::without_colour(said);
}

TEST(watch, tells_of_a_hang_once) {
    EXPECT_EQ(watch_for_a_minute(
                  {row(0, 12, true), row(1, 3, false, {{"fate", "returned"}}), row(2, 12, true)}),
              "xspawn: no progress for 30 s: ranks 0, 2 in all_reduce at In[5] line 12; rank 1 has "
              "returned. Nothing has been stopped.\n");
}

TEST(watch, tells_of_a_long_wait_for_a_busy_peer_but_not_of_a_pause) {
    const auto busy = row(1, 3, false, {{"has_run", true}});
    EXPECT_THAT(watch_for_a_minute({row(0, 12, true), busy}),
                AllOf(HasSubstr("waiting for 30 s"), HasSubstr("rank 1 running at In[5] line 3")));
    EXPECT_EQ(watch_for_a_minute({row(0, 12, false), busy}), "");
    EXPECT_EQ(watch_for_a_minute(json::array({row(0, 12, true, {{"is_debugged", true}})})), "");
}

class attempts : public testing::Test {
protected:
    attempt::agent& arrive(int rank) {
        return *one.admit(
            std::to_string(rank),
            {{"rank", rank}, {"world", 2}, {"host", "h"}, {"address", "a"}, {"port", 1}}, 0);
    }
    static json raised(const char* type, const char* message, int time) {
        return diagnose::failure{"", 1, time, diagnose::trace{type, message}};
    }

    manifest plan{.nprocs = 2};
    attempt one{plan, 0, 0};
};

TEST_F(attempts, start_and_release_the_ranks_together) {
    auto& first = arrive(0);
    EXPECT_FALSE(one.orders().contains("go"));
    auto& second = arrive(1);
    EXPECT_EQ(one.orders()["go"]["port"], 1);
    one.note_status(first, {{"op", "status"}, {"returned", true}}, 1);
    EXPECT_EQ(one.orders()["release"], false);
    one.note_status(second, {{"op", "end"}, {"returned", true}}, 1);
    EXPECT_EQ(one.orders()["release"], true);
    one.note_status(first, {{"op", "end"}, {"returned", true}}, 1);
    one.advance(1);
    EXPECT_TRUE(one.is_over());
    EXPECT_EQ(one.conclude().state, "succeeded");
}

TEST_F(attempts, blame_a_peer_that_was_still_unwinding) {
    auto& first = arrive(0);
    auto& second = arrive(1);
    one.note_status(
        first, {{"op", "end"}, {"failure", raised("RuntimeError", "Connection closed by peer", 1)}},
        1);
    one.advance(1.5);
    EXPECT_EQ(one.orders()["stop"], false);
    one.advance(2.5);
    EXPECT_EQ(one.orders()["stop"], true);
    one.note_status(second, {{"op", "end"}, {"unwinding", raised("ValueError", "bad batch", 2)}},
                    3);
    one.advance(3);
    EXPECT_EQ(one.conclude().rank, 1);
}

TEST_F(attempts, take_silence_for_a_lost_host) {
    auto& first = arrive(0);
    arrive(1);
    first.heard_at = 61;
    one.advance(61);
    EXPECT_THAT(one.conclude().headline,
                HasSubstr("rank 1 (pid 0) was lost: nothing has come from h"));
}

} // namespace
} // namespace xspawn::launch
