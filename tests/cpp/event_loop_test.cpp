#include "os/program.hpp"
#include "relay/event_loop.hpp"
#include "relay/queue_sink.hpp"
#include "relay/worker_channels.hpp"
#include "support.hpp"

#include <numeric>

namespace xspawn::relay {
namespace {

class event_loops : public testing::Test {
protected:
    void run_worker(const std::string& label, cell_id cell) {
        const auto null = os::open_null();
        const worker_channels channels(cell, workers::activity::working);
        os::child process({{"/bin/sh", "-c", "seq 500; exit 3"},
                           os::own_environment(),
                           {null.get(), channels.out.write.get(), channels.err.write.get()}});
        const int id = channels.enrol(relay, {process.pid(), label, "process"}, true);
        while (!process.exit_code()) {
            relay(request::inspect, worker_ids{id}, false);
            loop.drain();
        }
        relay(request::reaped, id, *process.exit_code());
        EXPECT_THAT(relay(request::report, worker_ids{id}, false).value().headline,
                    HasSubstr("exited with code 3"));
    }

    queue_sink shown;
    event_loop loop{shown};
    client relay = loop.connect();
};

TEST_F(event_loops, serve_many_owners_at_once_and_lose_no_line) {
    constexpr int owners = 6;
    relay(request::open, XSPAWN_GUARDIAN);
    relay(request::configure, true, 1'000'000, owners);
    const auto cell = loop.begin_cell();
    {
        std::vector<std::jthread> threads;
        threads.reserve(owners);
        for (int number = 0; number < owners; ++number) {
            threads.emplace_back([&, number] { run_worker(std::to_string(number), cell); });
        }
    }
    loop.end_cell();
    std::string text;
    for (const auto& each : shown.take()) {
        text += each.content.at("text").get<std::string>();
    }
    EXPECT_EQ(std::ranges::count(text, '\n'), owners * 500);
    EXPECT_EQ(std::ranges::count(std::get<1>(relay(request::timeline).value()), '\n'), owners);
}

TEST_F(event_loops, refuse_a_message_that_is_not_declared_so) {
    EXPECT_THROW(relay.call({{"op", "stacks"}, {"arguments", {"all"}}}), std::runtime_error);
    EXPECT_THROW(relay.call({{"op", "unknown"}}), std::runtime_error);
    EXPECT_THAT(relay(request::list), IsEmpty());
}

struct forgetful_sink final : sink {
    void publish(cell_id /*cell*/, const std::string& /*type*/, json /*content*/) override {}
    void continue_cell(cell_id /*earlier*/, cell_id /*later*/) override {}
    void forget_cells(cell_id first, const std::set<cell_id>& in_use) override {
        first_kept = first;
        also_kept = in_use;
    }
    cell_id first_kept = 0;
    std::set<cell_id> also_kept;
};

TEST(long_lives, forget_old_cells_but_for_those_in_the_background) {
    forgetful_sink shown;
    event_loop loop(shown);
    loop.begin_cell();
    const auto background = loop.branch();
    for (int cell = 0; cell < 5000; ++cell) {
        loop.begin_cell();
    }
    EXPECT_GT(shown.first_kept, 2900);
    EXPECT_THAT(shown.also_kept, ElementsAre(background));
}

TEST(history, stays_in_its_space_and_keeps_its_totals) {
    const auto file = workers::status_page::make_file();
    workers::status_page status_page(file.get());
    for (int task = 0; task < 10'000; ++task) {
        status_page.set(workers::activity::working, 1);
        status_page.set(workers::activity::idle, 1);
    }
    const auto track = status_page.past().read();
    EXPECT_LE(track.marks.size(), 1024);
    EXPECT_TRUE(std::ranges::is_sorted(track.marks, {}, &diagnose::mark::time));
    EXPECT_EQ(std::reduce(track.totals.begin(), track.totals.end()),
              track.marks.back().time - track.marks.front().time);
}

} // namespace
} // namespace xspawn::relay
