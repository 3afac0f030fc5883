#include "jobs/item_store.hpp"
#include "jobs/tray.hpp"
#include "os/files.hpp"
#include "ranks/map_progress.hpp"
#include "support.hpp"

namespace xspawn::jobs {
namespace {

namespace fs = std::filesystem;

class items : public in_folder {
protected:
    fs::path job(const char* id) const {
        fs::create_directory(folder() / id);
        return folder() / id;
    }

    static std::string record(std::int64_t index, const std::string& payload) {
        std::string bytes;
        append_record(bytes, {index, item_key::of(std::to_string(index)), payload});
        return bytes;
    }
};

TEST_F(items, a_log_that_is_cut_at_any_byte_loses_only_the_record_that_was_cut) {
    const std::vector<std::string> payloads{"mfirst", "+" + std::string(70, '\0'), "i12345678"};
    std::string whole(item_log_header);
    std::vector<std::size_t> ends;
    for (const auto& payload : payloads) {
        whole += record(std::ssize(ends), payload);
        ends.push_back(whole.size());
    }
    const auto earlier = job("aaaaaaaa");
    const item_writer unused(earlier);
    for (std::size_t size = 0; size <= whole.size(); ++size) {
        os::replace_file(earlier / "items/aaaaaaaa.log", whole.substr(0, size));
        const auto count = std::ranges::upper_bound(ends, size) - ends.begin();
        EXPECT_THAT(item_table(earlier).payloads(),
                    testing::ElementsAreArray(payloads.begin(), payloads.begin() + count));

        const auto later = job("bbbbbbbb");
        item_writer(later).adopt(earlier);
        const item_table resumed(later);
        for (std::int64_t index = 0; index < std::ssize(payloads); ++index) {
            const auto key = item_key::of(std::to_string(index));
            EXPECT_EQ(resumed.find_earlier(key) != nullptr, index < count) << size;
        }
        os::remove_folder(later);
    }
}

TEST_F(items, a_damaged_byte_never_gives_a_wrong_result) {
    const auto whole = record(0, "mfirst") + record(1, "msecond");
    for (std::size_t at = 0; at < whole.size(); ++at) {
        auto damaged = whole;
        damaged[at] = static_cast<char>(~damaged[at]);
        int count = 0;
        read_records(damaged, [&](const item_record& each) {
            ++count;
            EXPECT_EQ(each.payload, each.index == 0 ? "mfirst" : "msecond");
        });
        EXPECT_LT(count, 2);
    }
}

TEST_F(items, a_later_version_is_refused) {
    const std::string later("xspawn items 2\n\0", item_log_header.size());
    EXPECT_THROW(read_item_log(later, "log", {}), std::runtime_error);
}

TEST_F(items, a_tray_keeps_its_results_and_gives_back_what_has_not_begun) {
    const auto own = job("aaaaaaaa");
    const auto file = os::lock_file(item_writer(own).make_tray(0));
    tray owners(file.get());
    tray workers(file.get());
    ASSERT_TRUE(workers.begin_item());
    ASSERT_TRUE(workers.add({3, {}, "mkept"}));
    ASSERT_TRUE(workers.begin_item());
    EXPECT_FALSE(workers.add({4, {}, std::string(1 << 20, 'm')}));
    EXPECT_EQ(owners.close(), 2);
    EXPECT_FALSE(workers.begin_item());
    EXPECT_EQ(split_records(owners.records(0)).size(), 1);
    EXPECT_THAT(item_table(own).payloads(), ElementsAre("", "", "", "mkept"));
}

TEST(map_progress, the_rate_leaves_reused_items_out) {
    ranks::map_progress progress(900, 0);
    EXPECT_EQ(progress.line({900, 0, 1000}, {}, 1), "900 of 1000 done");
    EXPECT_EQ(
        progress.line({950, 2, 1000}, ranks::oldest_item{7, "'a\n'", 4}, 10),
        "950 of 1000 done, 2 failed | 5.0/s | 10 s left | item 7 has run for 4.0 s: 'a\\x0a'");
}

} // namespace
} // namespace xspawn::jobs
