// What a piece of compiled Python code may look up: the edges of the reach graph.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <string>

namespace xspawn::extract {

// One step of compiled code, as the interpreter's own `dis` reads it.
struct instruction {
    enum class kind : std::uint8_t {
        global,     // It reads, binds or deletes the global `text`.
        attribute,  // It reads the attribute `text`.
        imported,   // It imports the module `text`.
        constant,   // It loads a constant, whose strings are in `text`.
        store_item, // It assigns to an item.
        call,       // It follows a call's last argument.
        other,
    };
    kind sort = kind::other;
    std::string text;
};

struct mentions {
    std::set<std::string> globals;
    std::set<std::string> attributes;
    std::set<std::string> words; // Identifiers inside string constants.
    std::set<std::string> imports;
    std::set<std::string> variables; // Of the environment, that it sets; "" if one is computed.
    bool any_global = false;         // It uses globals(), eval or the like.
    bool computed_query = false; // It calls a method named query or eval on a computed argument.
};

// Adds what `program` mentions to `found`. Nested code objects are the caller's to add.
void scan(std::span<const instruction> program, mentions& found);

} // namespace xspawn::extract
