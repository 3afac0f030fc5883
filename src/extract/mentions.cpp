#include "extract/mentions.hpp"

#include "base/text.hpp"

#include <utility>

namespace xspawn::extract {
namespace {

using kind = instruction::kind;

// model.eval() and frame.query("a > @limit") are not computed: their text is all in sight.
bool takes_only_constants(std::span<const instruction> following) {
    for (const auto& next : following) {
        if (next.sort != kind::constant) {
            return next.sort == kind::call;
        }
    }
    return true;
}

bool opens_globals(const std::string& name) {
    return name == "globals" || name == "eval" || name == "exec";
}

bool is_setter(const std::string& method) {
    return method == "update" || method == "setdefault" || method == "pop";
}

bool is_path_to_globals(const std::string& attribute) {
    return attribute == "f_globals" || attribute == "__globals__" || attribute == "user_ns";
}

} // namespace

void scan(std::span<const instruction> program, mentions& found) {
    const auto text_at = [&](std::size_t at) {
        return at < program.size() && program[at].sort == kind::constant ? program[at].text : "";
    };
    std::string previous_name;
    for (std::size_t at = 0; at < program.size(); ++at) {
        const auto& [sort, text] = program[at];
        const auto receiver = std::exchange(previous_name, {});
        if (receiver == "environ" && at + 1 < program.size() &&
            program[at + 1].sort == kind::store_item) {
            found.variables.insert(text_at(at));
        }
        if (sort == kind::global) {
            previous_name = text;
            found.globals.insert(text);
            found.any_global |= opens_globals(text);
        } else if (sort == kind::attribute) {
            previous_name = text;
            found.attributes.insert(text);
            if (text == "putenv" || (receiver == "environ" && is_setter(text))) {
                found.variables.insert(text == "update" ? "" : text_at(at + 1));
            }
            found.any_global |=
                is_path_to_globals(text) || (receiver == "sys" && text == "modules");
            found.computed_query |= (text == "query" || text == "eval" || text == "evaluate") &&
                                    !takes_only_constants(program.subspan(at + 1));
        } else if (sort == kind::imported) {
            found.any_global |= text == "__main__";
            found.imports.insert(text);
        } else if (sort == kind::constant) {
            for (auto& word : identifiers_in(text)) {
                found.words.insert(std::move(word));
            }
        }
    }
}

} // namespace xspawn::extract
