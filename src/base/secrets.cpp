#include "base/secrets.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <string_view>

namespace xspawn {
namespace {

constexpr std::size_t shortest_secret = 4;

bool is_secret_name(std::string name) {
    constexpr std::array endings{"password", "passwd", "passphrase", "_pass",      "_pw",
                                 "token",    "secret", "_key",       "credential", "apikey"};
    std::ranges::transform(name, name.begin(), [](unsigned char letter) {
        return letter == '-' ? '_' : static_cast<char>(std::tolower(letter));
    });
    return std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

void add_url_passwords(std::string_view text, std::vector<std::string>& found) {
    for (auto at = text.find("://"); at != std::string_view::npos; at = text.find("://", at + 1)) {
        auto authority = text.substr(at + 3);
        authority = authority.substr(0, authority.find_first_of("/ \n'\""));
        const auto colon = authority.find(':');
        const auto end = authority.rfind('@');
        if (end != std::string_view::npos && colon < end) {
            found.emplace_back(authority.substr(colon + 1, end - colon - 1));
        }
    }
}

} // namespace

std::vector<std::string> secrets_in(const std::vector<std::string>& command,
                                    const std::map<std::string, std::string>& variables) {
    std::vector<std::string> found;
    for (std::size_t at = 0; at < command.size(); ++at) {
        const auto& word = command[at];
        const auto equals = word.find('=');
        if (equals != std::string::npos && is_secret_name(word.substr(0, equals))) {
            found.push_back(word.substr(equals + 1));
        } else if (word.starts_with('-') && is_secret_name(word) && at + 1 < command.size()) {
            found.push_back(command[at + 1]);
        }
    }
    for (const auto& [name, value] : variables) {
        if (is_secret_name(name)) {
            found.push_back(value);
        }
        add_url_passwords(value, found);
    }
    return found;
}

std::string masked(std::string text, const std::vector<std::string>& secrets) {
    auto all = secrets;
    add_url_passwords(text, all);
    std::erase_if(all, [](const auto& each) { return each.size() < shortest_secret; });
    std::ranges::sort(all, std::ranges::greater{}, &std::string::size);
    for (const auto& secret : all) {
        for (auto at = text.find(secret); at != std::string::npos; at = text.find(secret, at + 3)) {
            text.replace(at, secret.size(), "***");
        }
    }
    return text;
}

} // namespace xspawn
