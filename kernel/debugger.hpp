// xeus-python's debugger, with "render variable" done here: its own calls Python without the lock,
// which crashes the kernel. Read against xeus-python 0.18.3.
#pragma once

#include <pybind11/pybind11.h>
#include <xeus-python/xdebugger.hpp>

namespace xspawn::kernel {

class debugger final : public xpyt::debugger {
public:
    debugger(xeus::xcontext& context, const xeus::xkernel_configuration& config,
             const std::string& user, const std::string& session, const nl::json& options);

private:
    nl::json render_variable(const nl::json& request);
};

} // namespace xspawn::kernel
