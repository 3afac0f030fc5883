#include "base/text.hpp"
#include "extract/graph.hpp"
#include "extract/mentions.hpp"
#include "extract/module.hpp"
#include "extract/store.hpp"
#include "os/mapping.hpp"
#include "support.hpp"

namespace xspawn::extract {
namespace {

namespace fs = std::filesystem;

class modules : public in_folder {
protected:
    modules() {
        cells.add("a",
                  {"In[1]", split_lines("x = 1\ndef f():\r\n    return x\n"), {{1, 1}, {2, 3}}});
        cells.add("b", {"In[2]", split_lines("if x:\n    g = lambda: 2"), {{2, 2}}, 1});
    }
    module_text both() const {
        return compose_module(cells, {cells.find("b", 2).value(), cells.find("a", 3).value()});
    }
    cell_history cells;
};

TEST_F(modules, hold_only_what_is_asked_for_in_notebook_order) {
    EXPECT_EQ(both().source, "# Definitions that xspawn extracted from a notebook.\n"
                             "\n# Cell In[1]\ndef f():\n    return x\n"
                             "\n# Cell In[2]\nif True:\n    g = lambda: 2\n");
    EXPECT_EQ(both().shifts.at(cells.find("a", 2).value()), 2);
    EXPECT_FALSE(cells.find("b", 1));
    EXPECT_FALSE(cells.find("unknown", 1));
}

TEST_F(modules, are_named_after_their_content) {
    const auto first = write_module(folder(), both(), {{"data", "1"}});
    EXPECT_EQ(write_module(folder(), both(), {{"data", "1"}}), first);
    EXPECT_NE(write_module(folder(), both(), {{"data", "2"}}), first);
}

TEST_F(modules, map_their_lines_back_to_cells) {
    const auto source = (write_module(folder(), both()) / source_file_name).string();
    EXPECT_EQ(
        name_cells("  File \"" + source + "\", line 5, in f\n" + source + ":9: Warning", folder()),
        "  Cell In[1], line 3, in f\nCell In[2], line 3: Warning");
    EXPECT_EQ(name_cells(source + ":1 " + source, folder()), source + ":1 " + source);
}

TEST(graph, orders_what_is_reached_first_and_survives_cycles_and_depth) {
    reach_graph graph;
    const auto a = graph.add(reach_graph::root);
    const auto b = graph.add(a);
    const auto c = graph.add(b);
    graph.link(c, a);
    EXPECT_THAT(graph.load_order(), ElementsAre(c, b, a));
    EXPECT_THAT(graph.chain(c), ElementsAre(a, b, c));
    auto last = c;
    for (int count = 0; count < 1'000'000; ++count) {
        last = graph.add(last);
    }
    EXPECT_EQ(graph.load_order().front(), last);
}

TEST(mentions, tell_a_computed_query_from_a_constant_one) {
    using enum instruction::kind;
    const auto found_in = [](const std::vector<instruction>& program) {
        mentions found;
        scan(program, found);
        return found;
    };
    const auto in_sight =
        found_in({{global, "frame"}, {attribute, "query"}, {constant, "a > @limit2"}, {call, ""}});
    EXPECT_THAT(in_sight.globals, ElementsAre("frame"));
    EXPECT_THAT(in_sight.words, ElementsAre("a", "limit2"));
    EXPECT_FALSE(in_sight.computed_query || in_sight.any_global);
    EXPECT_TRUE(found_in({{global, "frame"}, {attribute, "query"}, {global, "text"}, {call, ""}})
                    .computed_query);
    EXPECT_TRUE(found_in({{global, "eval"}}).any_global);
}

using store = in_folder;

TEST_F(store, writes_equal_bytes_once_and_removes_them_with_the_last_holder) {
    value_store values({folder()});
    auto first = values.put("hello");
    const auto path = first->path();
    EXPECT_EQ(values.put("hello"), first);
    const os::mapping mapped(path);
    mapped.bytes()[0] = 'j';
    EXPECT_EQ(os::read_file(path), "hello");
    first.reset();
    EXPECT_FALSE(fs::exists(path));
    EXPECT_EQ(std::string(mapped.bytes().begin(), mapped.bytes().end()), "jello");
}

TEST_F(store, falls_back_to_the_next_folder_and_then_says_what_to_do) {
    EXPECT_EQ(fs::path(value_store({folder() / "no", folder()}).put("x")->path()).parent_path(),
              folder());
    EXPECT_THAT([&] { value_store({folder() / "no"}).put("x"); },
                testing::ThrowsMessage<std::system_error>(HasSubstr("TMPDIR")));
}

} // namespace
} // namespace xspawn::extract
