#include "os/network.hpp"

#include "os/posix/parts.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <array>
#include <stdexcept>

namespace xspawn::os {
namespace {

sockaddr_in look_up(const std::string& host) {
    addrinfo wanted{};
    wanted.ai_family = AF_INET;
    addrinfo* found = nullptr;
    if (const int error = ::getaddrinfo(host.c_str(), nullptr, &wanted, &found)) {
        throw std::runtime_error("cannot find the host " + host + ": " + ::gai_strerror(error));
    }
    const auto address = *reinterpret_cast<const sockaddr_in*>(found->ai_addr);
    ::freeaddrinfo(found);
    return address;
}

std::string text_of(const sockaddr_in& address) {
    std::array<char, INET_ADDRSTRLEN> text{};
    return ::inet_ntop(AF_INET, &address.sin_addr, text.data(), text.size());
}

descriptor make_socket(int type) {
    return open_socket(AF_INET, type);
}

sockaddr_in own_end(int socket) {
    sockaddr_in address{};
    socklen_t size = sizeof address;
    checked(::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size),
            "cannot tell a socket's address");
    return address;
}

// Names and addresses.
std::vector<std::pair<std::string, std::string>> working_interfaces() {
    std::vector<std::pair<std::string, std::string>> found;
    ifaddrs* first = nullptr;
    checked(::getifaddrs(&first), "cannot list the network interfaces");
    for (const auto* at = first; at != nullptr; at = at->ifa_next) {
        if (at->ifa_addr != nullptr && at->ifa_addr->sa_family == AF_INET &&
            (at->ifa_flags & IFF_UP) != 0) {
            found.emplace_back(at->ifa_name,
                               text_of(*reinterpret_cast<const sockaddr_in*>(at->ifa_addr)));
        }
    }
    ::freeifaddrs(first);
    return found;
}

} // namespace

listener listen_on(const std::string& address) {
    auto socket = make_socket(SOCK_STREAM);
    const auto where = look_up(address);
    checked(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&where), sizeof where),
            "cannot listen on " + address);
    checked(::listen(socket.get(), SOMAXCONN), "cannot listen on " + address);
    const int port = ntohs(own_end(socket.get()).sin_port);
    return {std::move(socket), port};
}

std::string host_name() {
    std::array<char, 256> name{};
    ::gethostname(name.data(), name.size() - 1);
    return name.data();
}

std::string resolve(const std::string& host) {
    return text_of(look_up(host));
}

std::string address_towards(const std::string& host) {
    const auto socket = make_socket(SOCK_DGRAM);
    auto where = look_up(host);
    where.sin_port = htons(1);
    checked(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&where), sizeof where),
            "cannot find a route to " + host);
    return text_of(own_end(socket.get()));
}

std::string outward_address() {
    std::string named;
    try {
        named = resolve(host_name());
    } catch (const std::runtime_error&) {
        named = loopback;
    }
    if (!named.starts_with("127.") && !interface_of(named).empty()) {
        return named;
    }
    for (const auto& [name, address] : working_interfaces()) {
        if (!address.starts_with("127.") && !name.starts_with("docker")) {
            return address;
        }
    }
    return loopback;
}

std::string interface_of(const std::string& address) {
    for (const auto& [name, own] : working_interfaces()) {
        if (own == address) {
            return name;
        }
    }
    return {};
}

} // namespace xspawn::os
