#include "os/program.hpp"
#include "relay/hub.hpp"
#include "relay/queue_sink.hpp"
#include "support.hpp"

namespace xspawn::relay {
namespace {

class hubs : public testing::Test {
protected:
    json ask(const json& request, const std::vector<int>& fds = {}) {
        return supervise::ask(relay.link(), request, fds).value().at("value");
    }

    void run_worker(const std::string& label, cell_id cell) {
        const auto null = os::open_null();
        const auto out = os::make_pipe();
        const auto err = os::make_pipe();
        const auto line = os::make_stream_sockets();
        const auto board = supervise::board::make_file();
        const auto ring = os::make_memory_file(sizeof(shortcut));
        supervise::board(board.get()).set(supervise::activity::working, cell);
        os::child process({{"/bin/sh", "-c", "seq 500; exit 3"},
                           os::own_environment(),
                           {null.get(), out.write.get(), err.write.get()}});
        const auto id =
            ask({{"op", "enrol"},
                 {"pid", process.pid()},
                 {"label", label},
                 {"role", "process"},
                 {"why_cold", ""},
                 {"cell", cell},
                 {"claimed", true}},
                {out.read.get(), err.read.get(), line.near.get(), board.get(), ring.get()});
        while (!process.exit_code()) {
            ask({{"op", "inspect"}, {"ids", {id}}, {"insists", false}});
            relay.drain();
        }
        ask({{"op", "reaped"}, {"ids", {id}}, {"exit_code", *process.exit_code()}});
        EXPECT_THAT(ask({{"op", "report"}, {"ids", {id}}, {"any_exit", false}})
                        .at("headline")
                        .get<std::string>(),
                    HasSubstr("exited with code 3"));
    }

    queue_sink shown;
    hub relay{shown};
};

TEST_F(hubs, serve_many_owners_at_once_and_lose_no_line) {
    constexpr int owners = 6;
    ask({{"op", "open"}, {"guardian", XSPAWN_GUARDIAN}});
    ask({{"op", "configure"},
         {"labels", true},
         {"output_cap", 1'000'000},
         {"max_workers", owners}});
    const auto cell = relay.begin_cell();
    {
        std::vector<std::jthread> threads;
        threads.reserve(owners);
        for (int number = 0; number < owners; ++number) {
            threads.emplace_back([&, number] { run_worker(std::to_string(number), cell); });
        }
    }
    relay.end_cell();
    std::string text;
    for (const auto& each : shown.take()) {
        text += each.content.at("text").get<std::string>();
    }
    EXPECT_EQ(std::ranges::count(text, '\n'), owners * 500);
    EXPECT_EQ(std::ranges::count(ask({{"op", "timeline"}}).at("text").get<std::string>(), '\n'),
              owners);
}

TEST(history, stays_in_its_space_and_keeps_its_totals) {
    const auto file = supervise::board::make_file();
    supervise::board board(file.get());
    for (int task = 0; task < 10'000; ++task) {
        board.set(supervise::activity::working, 1);
        board.set(supervise::activity::idle, 1);
    }
    const auto track = board.past().read();
    EXPECT_LE(track.marks.size(), 1024);
    EXPECT_TRUE(std::ranges::is_sorted(track.marks, {}, &diagnose::mark::time));
    EXPECT_EQ(track.totals[2] + track.totals[3],
              track.marks.back().time - track.marks.front().time);
}

} // namespace
} // namespace xspawn::relay
