#include "extract/mentions.hpp"

#include "base/text.hpp"

#include <span>
#include <utility>

namespace xspawn::extract {
namespace {

struct instruction {
    int operation;
    std::size_t argument;
};

std::vector<instruction> decode(const instruction_set& set, std::string_view bytes) {
    std::vector<instruction> program;
    std::size_t high = 0;
    for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
        const int operation = static_cast<unsigned char>(bytes[at]);
        const std::size_t argument = high | static_cast<unsigned char>(bytes[at + 1]);
        high = operation == set.extended_arg ? argument << 8U : 0;
        if (operation != set.extended_arg && !set.fillers.contains(operation)) {
            program.push_back({operation, argument});
        }
    }
    return program;
}

// model.eval() and frame.query("a > @limit") are not computed: their text is all in sight.
bool takes_only_constants(const instruction_set& set, std::span<const instruction> following) {
    for (const auto& next : following) {
        if (next.operation != set.load_constant) {
            return set.calls.contains(next.operation);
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

void scan(const instruction_set& set, const code_view& code, mentions& found) {
    const auto program = decode(set, code.instructions);
    const auto text_at = [&](std::size_t at) {
        const bool is_constant = at < program.size() && program[at].operation == set.load_constant;
        return is_constant ? code.strings.at(program[at].argument).value_or("") : "";
    };
    std::string previous_name;
    for (std::size_t at = 0; at < program.size(); ++at) {
        const auto [operation, argument] = program[at];
        const auto receiver = std::exchange(previous_name, {});
        if (receiver == "environ" && at + 1 < program.size() &&
            program[at + 1].operation == set.store_item) {
            found.variables.insert(text_at(at));
        }
        if (operation == set.load_global || set.global_uses.contains(operation)) {
            previous_name = code.names.at(operation == set.load_global ? argument / 2 : argument);
            found.globals.insert(previous_name);
            found.any_global |= opens_globals(previous_name);
        } else if (operation == set.load_attribute || operation == set.load_method) {
            const auto shift = operation == set.load_attribute ? set.attribute_shift : 0;
            const auto& name = code.names.at(argument >> shift);
            found.attributes.insert(name);
            previous_name = name;
            if (name == "putenv" || (receiver == "environ" && is_setter(name))) {
                found.variables.insert(name == "update" ? "" : text_at(at + 1));
            }
            found.any_global |=
                is_path_to_globals(name) || (receiver == "sys" && name == "modules");
            found.computed_query |= (name == "query" || name == "eval" || name == "evaluate") &&
                                    !takes_only_constants(set, std::span(program).subspan(at + 1));
        } else if (operation == set.import_name) {
            found.any_global |= code.names.at(argument) == "__main__";
            found.imports.insert(code.names.at(argument));
        } else if (operation == set.load_constant) {
            for (auto& word : identifiers_in(code.strings.at(argument).value_or(""))) {
                found.words.insert(std::move(word));
            }
        }
    }
}

} // namespace xspawn::extract
