// What a piece of compiled Python code may look up: the edges of the reach graph.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace xspawn::extract {

// The numbers of the instructions that matter, as the running interpreter gives them.
struct instruction_set {
    int extended_arg = 0;
    int load_global = 0;
    int load_attribute = 0;
    int load_method = 0;
    int load_constant = 0;
    int import_name = 0;
    int store_item = 0;
    int attribute_shift = 0;   // Flag bits below the name in load_attribute's argument.
    std::set<int> global_uses; // Other instructions whose argument names a global.
    std::set<int> calls;       // Instructions that follow a call's last argument.
    std::set<int> fillers;     // Instructions that stand for nothing.
};

struct code_view {
    std::string_view instructions;
    std::vector<std::string> names;
    std::vector<std::optional<std::string>> strings; // By constant; empty for other constants.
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

// Adds what `code` mentions to `found`. Nested code objects are the caller's to add.
void scan(const instruction_set& set, const code_view& code, mentions& found);

} // namespace xspawn::extract
