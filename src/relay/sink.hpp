// Where the relay's output goes. Each front end supplies one.
#pragma once

#include "base/messages.hpp"
#include "workers/status_page.hpp"

#include <set>

namespace xspawn::relay {

using workers::cell_id;

// The key in the metadata of a display that xspawn keeps redrawing: "bars", "curves", "panel",
// "over", or "place" while it is only kept free for one of these.
constexpr const char* live_mark = "xspawn";

class sink {
public:
    virtual ~sink() = default;
    // `type` and `content` are those of a Jupyter output message; text may be invalid UTF-8.
    // Calls come from any thread, one at a time, and must not wait for the GIL.
    virtual void publish(cell_id cell, const std::string& type, json content) = 0;
    // `later` carries on `earlier`, after an interrupt or in the background, and its output goes to
    // the same place.
    virtual void continue_cell(cell_id earlier, cell_id later) = 0;
    // Whether its reader sees displays change. A log wants all that was written, as it came.
    virtual bool is_a_page() const { return true; }
    // No more output will come for the cells before `first`, but for those `in_use`.
    virtual void forget_cells(cell_id /*first*/, const std::set<cell_id>& /*in_use*/) {}
};

} // namespace xspawn::relay
