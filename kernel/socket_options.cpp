#include "socket_options.hpp"

#include "interpose.hpp"

#include <zmq.h>

#include <array>
#include <cstdint>
#include <stdexcept>

namespace xspawn::kernel {
namespace {

thread_local const socket_options* in_force = nullptr; // NOLINT

bool set_number(void* socket, int option, int value) {
    return zmq_setsockopt(socket, option, &value, sizeof value) == 0;
}

void check_key(const std::string& key) {
    if (zmq_has("curve") == 0) {
        throw std::runtime_error("Jupyter asks for encryption, but this ZeroMQ has no CurveZMQ");
    }
    constexpr std::size_t key_size = 40;
    std::array<std::uint8_t, 32> decoded{};
    if (key.size() != key_size || zmq_z85_decode(decoded.data(), key.c_str()) == nullptr) {
        throw std::runtime_error("the connection file's curve_secretkey is no CurveZMQ key");
    }
}

} // namespace

socket_options::socket_options(std::string curve_secret_key)
    : m_secret_key(std::move(curve_secret_key)) {
    if (!m_secret_key.empty()) {
        check_key(m_secret_key);
    }
    in_force = this;
}

socket_options::~socket_options() {
    in_force = nullptr;
}

bool socket_options::apply(void* socket, int type) const {
    constexpr int depth = 500'000;
    if (!set_number(socket, ZMQ_SNDHWM, depth) || !set_number(socket, ZMQ_RCVHWM, depth)) {
        return false;
    }
    // The sockets of other types only join xeus-zmq's own threads.
    const bool faces_front_ends = type == ZMQ_ROUTER || type == ZMQ_XPUB;
    if (m_secret_key.empty() || !faces_front_ends) {
        return true;
    }
    const auto* key = m_secret_key.c_str();
    return zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, key, m_secret_key.size() + 1) == 0 &&
           set_number(socket, ZMQ_CURVE_SERVER, 1);
}

} // namespace xspawn::kernel

XSPAWN_INSTEAD_OF(void*, zmq_socket)(void* context, int type) {
    static const auto original = XSPAWN_ORIGINAL(zmq_socket);
    void* socket = original(context, type);
    const auto* options = xspawn::kernel::in_force;
    if (socket != nullptr && options != nullptr && !options->apply(socket, type)) {
        zmq_close(socket);
        return nullptr;
    }
    return socket;
}
