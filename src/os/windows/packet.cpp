// Packets are the messages of a named pipe. A sender does not know who will receive one, and may
// have ended by then. So it parks the handles in the process that made the pipe, which outlives its
// other users, and the receiver takes them from there.

#include "os/packet.hpp"

#include "os/windows/handles.hpp"

#include <array>
#include <cstring>
#include <system_error>

namespace xspawn::os {
namespace {

// The rest of a longer packet travels as a file, so that one read always takes a whole message.
constexpr std::size_t inline_limit = std::size_t{64} * 1024;
constexpr std::size_t longest = inline_limit + 4096;
constexpr DWORD both_ways = GENERIC_READ | GENERIC_WRITE;

// After the header. The handles follow, and then the data.
struct contents {
    std::uint64_t handles;
    std::uint64_t rest_size;
};

// Null if it has gone.
handle open_maker(HANDLE pipe) {
    ULONG pid = 0;
    ::GetNamedPipeServerProcessId(pipe, &pid);
    return handle(::OpenProcess(PROCESS_DUP_HANDLE, FALSE, pid));
}

HANDLE take_from(HANDLE maker, HANDLE parked) {
    HANDLE own = nullptr;
    ::DuplicateHandle(maker, parked, ::GetCurrentProcess(), &own, 0, FALSE,
                      DUPLICATE_SAME_ACCESS | DUPLICATE_CLOSE_SOURCE);
    return own;
}

template <class Plain>
std::string_view bytes_of(std::span<Plain> items) {
    return {reinterpret_cast<const char*>(items.data()), items.size_bytes()};
}

void append_file(HANDLE file, std::size_t size, std::string& data) {
    const auto start = data.size();
    data.resize(start + size);
    DWORD count = 0;
    for (std::size_t at = 0; at < size; at += count) {
        OVERLAPPED place{};
        place.Offset = static_cast<DWORD>(at);
        place.OffsetHigh = static_cast<DWORD>(at >> 32U);
        const auto most = static_cast<DWORD>(std::min<std::size_t>(size - at, 1U << 24U));
        require(::ReadFile(file, &data[start + at], most, &count, &place) && count > 0,
                "cannot read a long message");
    }
}

transfer receive(int socket, packet& into, std::span<char> header, DWORD milliseconds) {
    auto* pipe = handle_of(socket);
    const auto block = std::make_unique_for_overwrite<char[]>(longest);
    overlapped_call call(pipe);
    const auto result =
        call.finish(::ReadFile(pipe, block.get(), longest, nullptr, call.get()), milliseconds);
    if (result != transfer::done) {
        return result;
    }
    std::string_view rest(block.get(), call.count());
    const auto take = [&](void* to, std::size_t size) {
        rest.remove_prefix(rest.copy(static_cast<char*>(to), size));
    };
    contents has{};
    take(header.data(), header.size());
    take(&has, sizeof has);
    std::vector<HANDLE> parked(has.handles);
    take(parked.data(), parked.size() * sizeof(HANDLE));
    into.data = rest;
    into.fds.clear();
    const auto maker = parked.empty() ? nullptr : open_maker(pipe);
    for (auto* each : parked) {
        into.fds.push_back(
            descriptor_of(take_from(maker.get(), each), "cannot receive descriptors"));
    }
    if (has.rest_size > 0) {
        append_file(handle_of(into.fds.back().get()), has.rest_size, into.data);
        into.fds.pop_back();
    }
    return transfer::done;
}

} // namespace

socket_ends make_packet_sockets(bool /*is_for_tasks*/) {
    auto ends = make_named_pipe(PIPE_ACCESS_DUPLEX, PIPE_TYPE_MESSAGE | PIPE_READMODE_MESSAGE,
                                both_ways, FILE_FLAG_OVERLAPPED);
    DWORD mode = PIPE_READMODE_MESSAGE;
    require(::SetNamedPipeHandleState(handle_of(ends.far.get()), &mode, nullptr, nullptr),
            "cannot set a pipe up");
    return ends;
}

socket_ends make_stream_sockets() {
    return make_named_pipe(PIPE_ACCESS_DUPLEX, PIPE_TYPE_BYTE, both_ways, FILE_FLAG_OVERLAPPED);
}

transfer send_packet(int socket, std::string_view data, std::span<const int> fds,
                     std::string_view header) {
    if (fds.size() > most_fds_in_packet) {
        throw std::system_error(EMFILE, std::generic_category(), "too many descriptors to send");
    }
    auto* pipe = handle_of(socket);
    std::vector<int> passed(fds.begin(), fds.end());
    const auto more = data.substr(std::min(data.size(), inline_limit));
    descriptor rest;
    if (!more.empty()) {
        rest = make_memory_file();
        write_all(rest.get(), more);
        passed.push_back(rest.get());
    }
    const auto maker = passed.empty() ? nullptr : open_maker(pipe);
    std::vector<HANDLE> parked;
    for (const int fd : passed) {
        if (HANDLE copy = nullptr;
            ::DuplicateHandle(::GetCurrentProcess(), handle_of(fd), maker.get(), &copy, 0, FALSE,
                              DUPLICATE_SAME_ACCESS)) {
            parked.push_back(copy);
        }
    }
    const contents has{parked.size(), more.size()};
    const auto message = std::string(header)
                             .append(bytes_of(std::span(&has, 1)))
                             .append(bytes_of(std::span(parked)))
                             .append(data.substr(0, inline_limit));
    overlapped_call call(pipe);
    const auto size = static_cast<DWORD>(message.size());
    const auto result =
        parked.size() == passed.size()
            ? call.finish(::WriteFile(pipe, message.data(), size, nullptr, call.get()))
            : transfer::closed;
    for (auto* each : result == transfer::done ? std::vector<HANDLE>() : parked) {
        ::CloseHandle(take_from(maker.get(), each));
    }
    return result;
}

transfer receive_packet(int socket, packet& into, std::span<char> header) {
    return receive(socket, into, header, INFINITE);
}

void shut_down(int socket) {
    ::DisconnectNamedPipe(handle_of(socket));
}

void drop_waiting(int socket, std::size_t header_size) {
    std::vector<char> header(header_size);
    packet dropped;
    // No more than fits, since a sender may go on.
    for (auto left = static_cast<std::int64_t>(bytes_waiting(socket) + longest);
         left > 0 && receive(socket, dropped, header, 0) == transfer::done;) {
        left -= static_cast<std::int64_t>(std::min(dropped.data.size(), inline_limit) +
                                          sizeof(contents));
    }
}

void send_if_room(int socket, std::string_view data) {
    auto* pipe = handle_of(socket);
    overlapped_call call(pipe);
    call.finish(
        ::WriteFile(pipe, data.data(), static_cast<DWORD>(data.size()), nullptr, call.get()), 0);
}

} // namespace xspawn::os
