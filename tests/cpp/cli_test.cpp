#include "cli/notebook_file.hpp"
#include "support.hpp"

namespace xspawn::cli {
namespace {

std::string with_cell(const std::string& fields) {
    return R"({"nbformat": 4, "cells": [{"cell_type": "code", )" + fields + "}]}";
}

std::string utf16(const std::u16string& text, bool is_big) {
    std::string bytes;
    for (const auto unit : text) {
        bytes += {static_cast<char>(is_big ? unit >> 8U : unit),
                  static_cast<char>(is_big ? unit : unit >> 8U)};
    }
    return bytes;
}

TEST(notebooks, read_the_same_however_they_were_saved) {
    const auto plain = with_cell(R"("source": "a = 'é'\nNaN")");
    const std::u16string wide = uR"({"cells": [{"cell_type": "code", "source": "a = 'é'\nNaN"}]})";
    for (
        const auto& text : std::vector<std::string>{
            plain, "\xEF\xBB\xBF" + plain + "\r\n", utf16(u"\uFEFF" + wide, false),
            utf16(u"\uFEFF" + wide, true), utf16(wide, false),
            with_cell(R"("source": ["a = '\u00e9'\r\n", "NaN"])"),
            with_cell(
                R"("source": "a = 'é'\rNaN", "outputs": [NaN, -Infinity, "\ud83d", "\\ud83d\ud83d\ude00"])"),
            R"({"nbformat": 3, "worksheets": [{"cells": [{"cell_type": "code", "input": ["a = 'é'\n", "NaN"]}]}]})"}) {
        EXPECT_EQ(parse_notebook(text)["cells"][0]["source"], "a = 'é'\nNaN") << text;
    }
    const auto* second =
        R"({"nbformat": 2, "worksheets": [{"cells": [{"cell_type": "code", "input": ["a", "b"]},
                                                     {"cell_type": "heading", "level": 2, "source": "Title"}]}]})";
    EXPECT_EQ(parse_notebook(second)["cells"][0]["source"], "a\nb\n");
    EXPECT_EQ(parse_notebook(second)["cells"][1]["source"], "## Title");
}

TEST(notebooks, that_are_broken_name_the_cause) {
    for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
             {" \n", "is empty"},
             {"{\n\"cells\": [", "cut off: it ends at line 2"},
             {"{\n<<<<<<< HEAD\n", "merge conflict at line 2"},
             {"<!DOCTYPE html>", "web page"},
             {"version https://git-lfs", "Git LFS"},
             {"print(1)", "not a notebook"},
             {"{\"cells\": [],\n}", "not valid JSON at line 2"},
             {"{\"a\": \"\xE9 \"}", "not UTF-8"},
             {"{}", "no list of cells"},
             {R"({"cells": [], "nbformat": 5})", "format 5"},
             {R"({"cells": [1]})", "no cell_type in cell 1"},
             {R"({"cells": [{"cell_type": "Code"}]})", "unknown cell_type 'Code'"},
             {with_cell(R"("source": [1])"), "source of cell 1"},
             {R"({"cells": [], "metadata": {"kernelspec": {"language": "R"}}})", "written in R"},
             {std::string(100'000, '['), "nested"}}) {
        EXPECT_THAT([&] { parse_notebook(text); },
                    testing::ThrowsMessage<std::runtime_error>(HasSubstr(cause)));
    }
}

TEST(recorder, clears_when_told_and_joins_text) {
    auto cells = parse_notebook(with_cell(R"("source": "")"))["cells"];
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
