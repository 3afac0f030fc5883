#include "cli/installation.hpp"

#include "os/program.hpp"
#include "os/survey.hpp"

namespace xspawn::cli {

installation::installation()
    : command(os::own_program()), prefix(command.parent_path().parent_path()),
      python(prefix / "bin" / XSPAWN_PYTHON_NAME),
      job_program(prefix / XSPAWN_PACKAGE_DIR / "xspawn-job"),
      kernel(prefix / "bin/xspawn-kernel") {
    // After `pip install --user`, the interpreter is elsewhere.
    if (const auto found = os::find_program(XSPAWN_PYTHON_NAME, os::own_environment());
        !fs::exists(python) && !found.empty()) {
        python = found;
    }
}

} // namespace xspawn::cli
