#include "os/network.hpp"

#include "os/windows/handles.hpp"

#include <winsock2.h>

#include <array>

namespace xspawn::os {

listener listen_on(const std::string& address) {
    WSADATA library{};
    require(::WSAStartup(MAKEWORD(2, 2), &library) == 0, "cannot start Winsock");
    const auto socket = ::socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in where{.sin_family = AF_INET};
    where.sin_addr.s_addr = ::inet_addr(address.c_str());
    int size = sizeof where;
    auto* any = reinterpret_cast<sockaddr*>(&where);
    const bool is_bound = ::bind(socket, any, size) == 0 && ::getsockname(socket, any, &size) == 0;
    ::closesocket(socket);
    require(is_bound, "cannot find a free port on " + address);
    return {{}, ::ntohs(where.sin_port)};
}

std::string host_name() {
    std::array<wchar_t, 256> name{};
    DWORD size = name.size();
    ::GetComputerNameExW(ComputerNameDnsHostname, name.data(), &size);
    return narrow(name.data());
}

} // namespace xspawn::os
