// What the files of posix/ share with those of linux/ and portable/.
#pragma once

#include "os/packet.hpp"
#include "os/process.hpp"

#include <sys/socket.h>
#include <sys/stat.h>

namespace xspawn::os {

// Takes it over, and makes it close-on-exec.
descriptor not_inherited(int fd);
descriptor open_socket(int domain, int type);
void reap(int pid);
// Different for hosts that share a file system.
std::string host_identity();
// The same while a file is as it was. Only the thin file of each system knows the field's name.
std::int64_t modified_at(const struct stat& status);

// A command, as exec takes it.
struct exec_arguments {
    explicit exec_arguments(const command& what);

    std::vector<std::string> entries;
    std::vector<char*> arguments;
    std::vector<char*> variables;
    std::vector<descriptor> fds; // Copies, clear of the numbers that they are to get.
    sigset_t mask{};
};

iovec part(const char* data, std::size_t size);
// These give what sendmsg and recvmsg do.
ssize_t send_parts(int socket, std::span<iovec> parts, std::span<const int> fds);
ssize_t receive_parts(int socket, std::span<iovec> parts, std::vector<descriptor>& fds, int flags);
// After one of the two has failed. Throws for a true error.
transfer outcome_of_error(const char* what);
// The last descriptor that a packet came with. Throws if the system had no room for it.
descriptor take_last(std::vector<descriptor>& fds);
void append_file(int fd, std::string& data);

} // namespace xspawn::os
