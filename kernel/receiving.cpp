#include "receiving.hpp"

#include "interpose.hpp"

#include <zmq.h>

#include <cerrno>
#include <optional>
#include <utility>

namespace xspawn::kernel {
namespace {

struct receiver_state {
    bool is_impatient = false;
    std::optional<int> frames_after_delimiter;
    std::string content;
};

thread_local receiver_state receiver; // NOLINT

void note_frame(zmq_msg_t* frame) {
    // The signature, the header, the parent's header and the metadata come before the content.
    constexpr int content_frame = 5;
    const std::string_view data(static_cast<const char*>(zmq_msg_data(frame)), zmq_msg_size(frame));
    auto& count = receiver.frames_after_delimiter;
    if (!count && data == "<IDS|MSG>") {
        count = 0;
    } else if (count && ++*count == content_frame) {
        receiver.content = data;
    }
    if (zmq_msg_more(frame) == 0) {
        count.reset();
    }
}

} // namespace

without_waiting::without_waiting() {
    receiver.is_impatient = true;
}

without_waiting::~without_waiting() {
    receiver.is_impatient = false;
}

std::string take_received_content() {
    return std::exchange(receiver.content, {});
}

} // namespace xspawn::kernel

XSPAWN_INSTEAD_OF(int, zmq_msg_recv)(zmq_msg_t* frame, void* socket, int flags) {
    static const auto original = XSPAWN_ORIGINAL(zmq_msg_recv);
    const bool is_impatient = xspawn::kernel::receiver.is_impatient;
    const int size = original(frame, socket, is_impatient ? flags | ZMQ_DONTWAIT : flags);
    if (size >= 0) {
        xspawn::kernel::note_frame(frame);
    } else if (is_impatient && errno == EAGAIN) {
        errno = ENOMSG;
    }
    return size;
}
