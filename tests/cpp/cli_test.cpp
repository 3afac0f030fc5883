#include "cli/notebook_file.hpp"
#include "support.hpp"

namespace xspawn::cli {
namespace {

TEST(recorder, clears_when_told_and_joins_text) {
    auto cells = json::parse(R"([{"cell_type": "code", "outputs": []}])");
    output_recorder recorder(cells);
    recorder.record(0, "stream", {{"name", "stdout"}, {"text", "gone"}});
    recorder.record(0, "clear_output", {{"wait", true}});
    EXPECT_EQ(cells[0]["outputs"].size(), 1);
    recorder.record(0, "stream", {{"name", "stdout"}, {"text", "a"}});
    recorder.record(0, "stream", {{"name", "stdout"}, {"text", "b"}});
    EXPECT_EQ(cells[0]["outputs"].dump(),
              R"([{"name":"stdout","output_type":"stream","text":"ab"}])");
}

} // namespace
} // namespace xspawn::cli
