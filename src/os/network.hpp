// This host's addresses, and ports that are taken without a race. IPv4.
#pragma once

#include "os/descriptor.hpp"

namespace xspawn::os {

constexpr const char* loopback = "127.0.0.1";

struct listener {
    descriptor socket;
    int port = 0;
};

// On a port that the system chooses. Windows gives only the port, which was free a moment ago.
listener listen_on(const std::string& address);

std::string host_name();

// The rest is there only where jobs are.

// The numeric address of a name. Throws if it has none.
std::string resolve(const std::string& host);
// The address that this host would use to reach another. Nothing is sent.
std::string address_towards(const std::string& host);
// An address that other hosts can probably reach; loopback if this host has no other.
std::string outward_address();
// The network interface that has this address, or nothing.
std::string interface_of(const std::string& address);

} // namespace xspawn::os
