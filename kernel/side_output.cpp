#include "side_output.hpp"

#include "os/process.hpp"

namespace xspawn::kernel {
namespace {

constexpr std::chrono::milliseconds batch_time(50);
// Beyond this many in a batch, the order between the two streams is given up.
constexpr std::size_t most_pieces = 16;

} // namespace

side_output::side_output(publisher& out) : m_out(out) {
    const os::signals_blocked blocked;
    m_thread = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void side_output::write(const std::string& parent, const std::string& stream,
                        const std::string& text) {
    const std::scoped_lock lock(m_mutex);
    auto& pieces = m_waiting[parent];
    if (!pieces.empty() && pieces.back().stream == stream) {
        pieces.back().text += text;
    } else if (pieces.size() >= most_pieces) {
        pieces.at(pieces.size() - 2).text += text;
    } else {
        pieces.push_back({stream, text});
        m_news.notify_one();
    }
}

void side_output::flush() {
    const std::scoped_lock lock(m_mutex);
    for (auto& [parent, pieces] : std::exchange(m_waiting, {})) {
        const auto header = json::parse(parent, nullptr, false);
        for (auto& each : pieces) {
            m_out.send(header, "stream", {{"name", each.stream}, {"text", std::move(each.text)}});
        }
    }
}

void side_output::run(const std::stop_token& stop) {
    while (true) {
        {
            std::unique_lock lock(m_mutex);
            if (!m_news.wait(lock, stop, [this] { return !m_waiting.empty(); })) {
                return;
            }
        }
        std::this_thread::sleep_for(batch_time);
        flush();
    }
}

} // namespace xspawn::kernel
