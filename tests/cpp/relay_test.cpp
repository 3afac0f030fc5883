#include "os/descriptor.hpp"
#include "relay/frames.hpp"
#include "relay/line_buffer.hpp"
#include "relay/transcript.hpp"
#include "support.hpp"

#include <random>

namespace xspawn::relay {
namespace {

constexpr std::string_view marker = "0123456789abcdef";
using record = std::pair<frame_kind, std::string>;

// Adjacent text is joined, so that the result does not depend on where the bytes were cut.
std::vector<record> decode_in_pieces(std::string_view bytes, std::mt19937& random) {
    std::vector<record> records;
    const auto handle = [&](frame_kind kind, std::string_view data) {
        if (kind != frame_kind::text || records.empty() || records.back().first != kind) {
            records.emplace_back(kind, "");
        }
        records.back().second += data;
    };
    frame_decoder decoder(marker);
    while (!bytes.empty()) {
        const auto piece = bytes.substr(0, 1 + random() % (random() % 2 == 0 ? 8 : 6000));
        decoder.feed(piece, handle);
        bytes.remove_prefix(piece.size());
    }
    decoder.finish(handle);
    return records;
}

// Mostly bytes that could start a frame.
std::string noise(std::mt19937& random, std::size_t most) {
    std::string text(1, 'x');
    for (auto size = random() % most; text.size() < size;) {
        text += random() % 2 == 0
                    ? '\0' + std::string(marker.substr(0, random() % marker.size())) + "x"
                    : std::string(1, static_cast<char>(random()));
    }
    return text;
}

TEST(frames, fuzz_gives_back_what_was_sent_however_it_is_cut) {
    for (unsigned seed = 0; seed < 2000; ++seed) {
        std::mt19937 random(seed);
        std::vector<record> sent;
        std::string bytes;
        for (int count = 0; count < 4; ++count) {
            bytes += sent.emplace_back(frame_kind::text, noise(random, 60)).second;
            const auto& payload =
                sent.emplace_back(frame_kind::event, noise(random, 10'000)).second;
            for (const auto& frame : encode_frames(marker, frame_kind::event, seed, payload)) {
                bytes += frame;
            }
        }
        ASSERT_EQ(decode_in_pieces(bytes, random), sent) << seed;
    }
}

TEST(frames, fuzz_survives_damage_and_invents_nothing) {
    for (unsigned seed = 0; seed < 20'000; ++seed) {
        std::mt19937 random(seed);
        std::string bytes;
        for (int count = 0; count < 6; ++count) {
            bytes += encode_frames(marker, frame_kind::cell, 1, noise(random, 20)).front();
            bytes[random() % bytes.size()] = static_cast<char>(random());
            bytes.resize(bytes.size() - random() % 3);
        }
        const auto first = decode_in_pieces(bytes, random);
        ASSERT_EQ(decode_in_pieces(bytes, random), first) << seed;
        std::size_t size = 0;
        for (const auto& each : first) {
            size += each.second.size();
        }
        ASSERT_LE(size, bytes.size()) << seed;
    }
}

TEST(frames, of_two_writers_may_interleave) {
    const auto a = encode_frames(marker, frame_kind::event, 1, std::string(5000, 'a'));
    const auto b = encode_frames(marker, frame_kind::event, 2, std::string(5000, 'b'));
    std::mt19937 random(a.size());
    EXPECT_THAT(decode_in_pieces(a.at(0) + b.at(0) + b.at(1) + a.at(1), random),
                ElementsAre(record{frame_kind::event, std::string(5000, 'b')},
                            record{frame_kind::event, std::string(5000, 'a')}));
}

TEST(line_buffer, never_cuts_a_character_and_keeps_a_bars_last_state) {
    line_buffer buffer(true);
    EXPECT_EQ(buffer.add("one\r\ntwo \xE2\x82"), "one\n");
    EXPECT_EQ(buffer.take_rest(false), "two ");
    EXPECT_EQ(buffer.add("\xAC\n\r10%\r20%"), "€\n");
    EXPECT_EQ(buffer.appearance(), "20%");
    EXPECT_EQ(buffer.add("\r30%\n"), "30%\n");
}

class transcripts : public in_folder, public sink {
protected:
    void publish(cell_id /*cell*/, const std::string& type, json content) override {
        types.push_back(type);
        text += type == "stream" ? content["text"] : content["data"].value("text/plain", json(""));
    }
    void continue_cell(cell_id /*earlier*/, cell_id /*later*/) override {}

    output_options options{true, 100, folder()};
    transcript cell{7, *this, options};
    std::vector<std::string> types;
    std::string text;
    const speaker a{1, "rank 0"};
    const speaker b{2, "rank 1"};
};

TEST_F(transcripts, label_lines_only_where_several_speak) {
    cell.write(a, stream::out, "alone\nhalf");
    cell.flush(false);
    cell.write(b, stream::out, "x\ny\n");
    cell.write({}, stream::out, "kernel\n");
    cell.flush(false);
    EXPECT_EQ(text, "alone\nhalf\n[rank 1] x\n[rank 1] y\nkernel\n");
    EXPECT_EQ(types.size(), 2);
}

TEST_F(transcripts, show_head_and_tail_of_a_flood_and_log_it_all) {
    std::string all;
    for (int line = 0; line < 20'000; ++line) {
        all += std::to_string(line) + "\n";
    }
    cell.write(a, stream::out, all);
    cell.conclude(false);
    EXPECT_THAT(text, AllOf(testing::StartsWith("0\n1\n"), HasSubstr("\n19999\n"),
                            HasSubstr("cell-7.log"), Not(HasSubstr("\n5000\n"))));
    EXPECT_EQ(os::read_file(folder() / "cell-7.log"), all);
}

TEST_F(transcripts, update_all_bars_in_one_display) {
    cell.draw_bar(a, "bar", "1%");
    cell.flush(true);
    cell.draw_bar(b, "bar", "5%");
    cell.draw_bar(a, "bar", "2%");
    cell.flush(true);
    EXPECT_THAT(types, ElementsAre("display_data", "update_display_data"));
    EXPECT_THAT(text, testing::EndsWith("[rank 0] 2%\n[rank 1] 5%\n"));
    cell.write(a, stream::err, "100%\n");
    cell.flush(false);
    EXPECT_THAT(text, testing::EndsWith("[rank 0] 100%\n"));
}

} // namespace
} // namespace xspawn::relay
