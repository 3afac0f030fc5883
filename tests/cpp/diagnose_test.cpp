#include "base/style.hpp"
#include "base/table.hpp"
#include "diagnose/advice.hpp"
#include "diagnose/report.hpp"
#include "support.hpp"

#include <csignal>

namespace xspawn::diagnose {
namespace {

failure raised(int rank, std::int64_t time, const std::string& message, int line = 3) {
    const stack frames{{"/lib/xspawn/_workers/life.py", 1, "guard"},
                       {"cell", line, "train", "In[2]", "step()"}};
    return {"rank " + std::to_string(rank), 100 + rank, time,
            trace{"RuntimeError", message, frames}};
}

failure died(int rank, std::int64_t time, int code) {
    return {"rank " + std::to_string(rank), 100 + rank, time, std::nullopt, code};
}

std::string report_on(std::vector<failure> failures) {
    sort_by_blame(failures);
    return without_colour(report(failures));
}

TEST(report, leads_with_the_first_cause_and_folds_the_rest) {
    EXPECT_EQ(report_on({raised(0, 1, "Connection closed by peer [a]", 7), raised(2, 6, "bad"),
                         raised(3, 2, "Connection closed by peer [b]", 7), raised(1, 5, "bad")}),
              "rank 1 (pid 101) failed\n"
              "RuntimeError                              Traceback (most recent call last)\n"
              "Cell In[2], line 3, in train\n"
              "----> 3 step()\n"
              "\n"
              "RuntimeError: bad\n"
              "rank 2: the same failure as rank 1\n"
              "ranks 0, 3: then lost contact at In[2] line 7 (RuntimeError)\n");
}

TEST(report, ranks_a_death_above_an_earlier_lost_connection) {
    EXPECT_THAT(report_on({raised(0, 1, "Connection reset by peer"), died(1, 9, 3)}),
                testing::StartsWith("rank 1 (pid 101) exited with code 3\n"));
}

TEST(report, blames_memory_only_on_evidence) {
    auto killed = died(0, 1, -SIGKILL);
    killed.last_size = std::size_t{3} << 29U;
    EXPECT_THAT(report_on({killed}),
                AllOf(HasSubstr("SIGKILL"), HasSubstr("1.5 GiB"), Not(HasSubstr("memory"))));
    killed.memory_evidence = "the counter rose";
    EXPECT_THAT(report_on({killed}), HasSubstr("ran out of memory: the counter rose"));
}

TEST(report, groups_equal_stacks) {
    const auto at = [](int line) { return stack{{"cell", line, "f", "In[5]"}}; };
    const std::vector<stack_sample> seen{
        {"rank 0", at(12)}, {"rank 1", at(2)}, {"rank 2", at(12)}, {"rank 3", {}}};
    EXPECT_THAT(without_colour(report(seen)),
                AllOf(HasSubstr("ranks 0, 2 at In[5] line 12"), HasSubstr("rank 1 at In[5] line 2"),
                      HasSubstr("rank 3: no answer")));
}

TEST(dump, gives_the_stack_of_the_thread_that_crashed) {
    EXPECT_THAT(
        parse_dump(
            "Fatal Python error: Aborted\n\nThread 0x1 (most recent call first):\n"
            "  File \"other.py\", line 1 in idle\n\n"
            "Current thread 0x2 (most recent call first):\n"
            "  File \"/d\\xe9/a.py\", line 7 in \\u9762\n  File \"b.py\", line 2 in outer\n\n"
            "Thread 0x3 (most recent call first):\n  File \"main.py\", line 1 in wait\n"),
        ElementsAre(frame{"b.py", 2, "outer"}, frame{"/dé/a.py", 7, "面"}));
}

TEST(advice, covers_each_known_error_once) {
    const std::map<std::string, std::string> cures = {
        {"RuntimeError: CUDA error: initialization error", "fork"},
        {"current process has finished its bootstrapping phase.", "__main__"},
        {"[Errno 98] Address already in use", "port"},
        {"Bus error. It is possible that dataloader's workers are out of shared memory.",
         "/dev/shm"},
        {"daemonic processes are not allowed to have children", "ProcessPoolExecutor"},
        {"TBE Subprocess[task_distribute] raise error[], main process disappeared!",
         "after-effect"},
        {"Maybe you are trying to call 'mindspore.communication.init()' without using 'mpirun'",
         "MS_ROLE"},
        {"Distributed package doesn't have NCCL built in", "does not match the device"}};
    for (const auto& [error, cure] : cures) {
        EXPECT_THAT(advice_for(error), ElementsAre(HasSubstr(cure))) << error;
    }
    EXPECT_THAT(advice_for("division by zero"), IsEmpty());
}

TEST(style, colour_never_changes_the_text) {
    for (const std::string line : {"x[1m", "é = 1;2"}) {
        EXPECT_EQ(without_colour(alarm(bold(line))), line);
    }
}

TEST(table, keeps_text_as_text) {
    const table rows{{"é", "b"}, {"<script>", ""}};
    EXPECT_EQ(as_text(rows), "é         b\n<script>");
    EXPECT_THAT(as_html(rows), HasSubstr(">&#60;script&#62;<"));
}

} // namespace
} // namespace xspawn::diagnose
