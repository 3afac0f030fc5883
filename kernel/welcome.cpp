// xeus-zmq 4.0 leaves the parent header and the metadata of its iopub_welcome null, where the
// protocol has objects, and clients fail on that. This definition of the constructor that it calls
// stands in front of xeus's own.

#include <xeus/xmessage.hpp>

namespace {

nl::json object_if_null(nl::json value) {
    return value.is_null() ? nl::json::object() : std::move(value);
}

} // namespace

// NOLINTNEXTLINE(modernize-pass-by-value): xeus declares it so.
__attribute__((visibility("default"))) xeus::xpub_message::xpub_message(const std::string& topic,
                                                                        xmessage_base_data&& data)
    : xpub_message(topic, std::move(data.m_header), object_if_null(std::move(data.m_parent_header)),
                   object_if_null(std::move(data.m_metadata)), std::move(data.m_content),
                   std::move(data.m_buffers)) {}
