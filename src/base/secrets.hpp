// Hiding passwords and tokens in what the command prints about a job.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace xspawn {

// Returns the secrets in a command line and in variables: the values of options and variables with
// a name such as "token" or "password", and the passwords of URLs.
std::vector<std::string> secrets_in(const std::vector<std::string>& command,
                                    const std::map<std::string, std::string>& variables);
// Replaces each of the secrets, and the password of any URL, with "***".
std::string masked(std::string text, const std::vector<std::string>& secrets);

} // namespace xspawn
