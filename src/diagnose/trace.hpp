// Stacks and exceptions as workers describe them, and their text.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string>
#include <vector>

namespace xspawn::diagnose {

struct frame {
    std::string file;
    int line = 0;
    std::string function;
    // For code whose file is not on disk: its cell, if it has one, and the text of the line.
    std::string cell;
    std::string text;

    bool operator==(const frame&) const = default;
};

using stack = std::vector<frame>; // The outermost frame first.

struct trace {
    std::string type;
    std::string message;
    stack frames;
    std::vector<trace> earlier; // At most one: the cause, or else the context.
    bool earlier_is_cause = false;
    std::vector<trace> members; // Of an exception group.
};

void from_json(const nlohmann::json& fields, frame& into);
void from_json(const nlohmann::json& fields, trace& into);
void to_json(nlohmann::json& fields, const frame& from);
void to_json(nlohmann::json& fields, const trace& from);

// The stack of the thread that a dump by Python's faulthandler blames, or else of the main thread.
stack parse_dump(std::string_view dump);

// These are coloured, and leave out the frames of xspawn and of the machinery that starts workers.
std::string render(const stack& frames);
std::string render(const trace& error);
// "In[3] line 12", of the innermost frame that is in a cell, or else in the user's own files, or
// else of the innermost.
std::string place_of(const stack& frames);
// "in all_reduce at In[3] line 12": with the library function that was called there, if any.
std::string whereabouts(const stack& frames);
// The file of a made-up innermost frame: for a collective that has returned, but not finished.
constexpr const char* unfinished_collective = "<unfinished>";
// Whether it is in a call that other ranks must make too.
bool waits_for_peers(const stack& frames);
// Only the frame that place_of names.
stack users_frame_of(const stack& frames);

} // namespace xspawn::diagnose
