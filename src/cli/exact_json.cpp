#include "cli/exact_json.hpp"

#include "base/digest.hpp"

namespace xspawn::cli {
namespace {

// The start of a string that stands for an integer, with its quotation mark.
const std::string& opening() {
    static const auto text = "\"integer " + random_id() + " ";
    return text;
}

// The size of the string or number that the text starts with, or 1 if it starts with neither.
std::size_t token_size(std::string_view text) {
    if (!text.starts_with('"')) {
        const auto end = std::min(text.find_first_not_of("0123456789+-.eE"), text.size());
        return std::max<std::size_t>(end, 1);
    }
    std::size_t at = 1;
    while (at < text.size() && text[at] != '"') {
        at += text[at] == '\\' ? 2 : 1;
    }
    return std::min(at + 1, text.size());
}

bool is_long_integer(std::string_view token) {
    constexpr std::size_t most_safe_digits = 18;
    const auto digits = token.substr(token.starts_with('-') ? 1 : 0);
    return digits.size() > most_safe_digits &&
           digits.find_first_not_of("0123456789") == std::string_view::npos;
}

} // namespace

json parse_exactly(std::string_view text, bool may_throw) {
    std::string marked;
    while (!text.empty()) {
        const auto token = text.substr(0, token_size(text));
        if (is_long_integer(token)) {
            marked.append(opening()).append(token).append("\"");
        } else {
            marked.append(token);
        }
        text.remove_prefix(token.size());
    }
    return json::parse(marked, nullptr, may_throw);
}

std::string dump_exactly(const json& value, int indent) {
    const auto marked = value.dump(indent, ' ', false, json::error_handler_t::replace);
    std::string text;
    std::size_t done = 0;
    for (auto at = marked.find(opening()); at != marked.npos; at = marked.find(opening(), done)) {
        const auto digits = at + opening().size();
        const auto end = marked.find('"', digits);
        text.append(marked, done, at - done).append(marked, digits, end - digits);
        done = end + 1;
    }
    return text.append(marked, done);
}

} // namespace xspawn::cli
