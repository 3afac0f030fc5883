// The JSON text of a notebook file, before anything parses it.
#pragma once

#include <string>
#include <string_view>

namespace xspawn::extract {

// Leaves of the outputs and the widgets' state only their line ends, so that they take no memory
// and an error elsewhere keeps its line. The text is UTF-8, and need not be valid JSON.
std::string without_outputs(std::string_view text);

} // namespace xspawn::extract
