#include "iopub_socket.hpp"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <xeus-zmq/xmiddleware.hpp>
#include <zmq_addon.hpp>

#include <span>

namespace xspawn::kernel {

iopub_socket::iopub_socket(xeus::xcontext& context, const xeus::xconfiguration& config)
    : m_socket(context.get_wrapped_context<zmq::context_t>(), zmq::socket_type::pub) {
    constexpr std::string_view prefix = "hmac-";
    const auto take_key = [&](const xeus::xcommon_configuration& common) {
        if (common.m_signature_scheme.starts_with(prefix)) {
            m_digest = common.m_signature_scheme.substr(prefix.size());
            m_key = common.m_key;
        }
    };
    std::visit(take_key, config);
    m_socket.set(zmq::sockopt::linger, xeus::get_socket_linger());
    m_socket.connect(xeus::get_publisher_end_point());
}

std::string iopub_socket::sign(const std::string& header, const message_parts& parts) const {
    if (m_digest.empty()) {
        return {};
    }
    const auto text = header + parts.parent + parts.metadata + parts.content;
    std::array<unsigned char, EVP_MAX_MD_SIZE> code{};
    std::size_t size = 0;
    if (EVP_Q_mac(nullptr, "HMAC", nullptr, m_digest.c_str(), nullptr, m_key.data(), m_key.size(),
                  reinterpret_cast<const unsigned char*>(text.data()), text.size(), code.data(),
                  code.size(), &size) == nullptr) {
        throw std::runtime_error("cannot sign a message with hmac-" + m_digest);
    }
    return fmt::format("{:02x}", fmt::join(std::span(code).first(size), ""));
}

void iopub_socket::send(const std::string& topic, const std::string& header,
                        const message_parts& parts) {
    zmq::multipart_t frames;
    frames.addstr(topic);
    frames.addstr("<IDS|MSG>");
    frames.addstr(sign(header, parts));
    for (const auto* text : {&header, &parts.parent, &parts.metadata, &parts.content}) {
        frames.addstr(*text);
    }
    for (const auto& buffer : parts.buffers) {
        frames.addmem(buffer.data(), buffer.size());
    }
    frames.send(m_socket);
}

} // namespace xspawn::kernel
