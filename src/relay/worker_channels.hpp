// What connects a new worker to the relay. Its owner makes these, starts the worker with its ends,
// enrols it, and lets go.
#pragma once

#include "relay/messages.hpp"
#include "relay/ring_buffer.hpp"

namespace xspawn::relay {

struct worker_channels {
    explicit worker_channels(cell_id at, workers::activity state = workers::activity::starting)
        : cell(at) {
        workers::status_page(status.get()).set(state, cell);
    }

    // Returns the worker's id.
    int enrol(client relay, const workers::worker_identity& who, bool is_awaited) const {
        return relay.call(
            request::enrol(who, cell, is_awaited),
            {out.read.get(), err.read.get(), probes.near.get(), status.get(), ring.get()});
    }

    // For the worker, besides its stdout and stderr.
    std::vector<int> far_ends() const { return {status.get(), ring.get(), probes.far.get()}; }

    cell_id cell;
    os::pipe_ends out = os::make_pipe();
    os::pipe_ends err = os::make_pipe();
    os::socket_ends probes = os::make_stream_sockets();
    os::descriptor status = workers::status_page::make_file();
    os::descriptor ring = os::make_memory_file(sizeof(ring_buffer));
};

} // namespace xspawn::relay
