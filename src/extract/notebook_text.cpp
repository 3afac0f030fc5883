#include "extract/notebook_text.hpp"

#include <stdexcept>
#include <utility>
#include <vector>

namespace xspawn::extract {

constexpr std::size_t deepest = 200;

std::string without_outputs(std::string_view text) {
    std::string kept;
    std::vector<std::string_view> path; // The key of each open list or object.
    std::string_view key;
    std::size_t hidden_from = 0; // The depth of what is being left out.
    for (std::size_t at = 0; at < text.size(); ++at) {
        const std::size_t start = at;
        const char letter = text[at];
        const bool was_hidden = hidden_from != 0;
        if (letter == '"') {
            for (++at; at < text.size() && text[at] != '"' && text[at] != '\n'; ++at) {
                at += text[at] == '\\' ? 1 : 0;
            }
            key = text.substr(start + 1, at - start - 1);
        } else if (letter == '[' || letter == '{') {
            const auto depth = path.size();
            const bool is_output = (key == "outputs" && depth > 2 && path[depth - 2] == "cells") ||
                                   (key == "widgets" && depth == 2 && path[1] == "metadata");
            path.push_back(std::exchange(key, {}));
            hidden_from = !was_hidden && is_output ? path.size() : hidden_from;
        } else if ((letter == ']' || letter == '}') && !path.empty()) {
            hidden_from = hidden_from == path.size() ? 0 : hidden_from;
            path.pop_back();
            key = {};
        } else if (letter == '<') {
            hidden_from = 0; // The marker of a merge conflict, for the parser to meet.
        }
        if (!was_hidden || hidden_from == 0 || letter == '\n') {
            kept += text.substr(start, at - start + 1);
        }
        if (path.size() > deepest) {
            throw std::invalid_argument("is nested more than " + std::to_string(deepest) +
                                        " levels deep");
        }
    }
    return kept;
}

} // namespace xspawn::extract
