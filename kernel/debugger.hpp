// xeus-python's debugger, with "render variable" done here: its own calls Python without the lock,
// which crashes the kernel. Read against xeus-python 0.18.3.
#pragma once

#include <pybind11/pybind11.h>
#include <xeus-python/xdebugger.hpp>

namespace xspawn::kernel {

// In a folder named as ipykernel's is, by which libraries know a cell's code.
std::string file_of_cell(const std::string& code);

class debugger final : public xpyt::debugger {
public:
    debugger(xeus::xcontext& context, const xeus::xkernel_configuration& config,
             const std::string& user, const std::string& session, const nl::json& options);

private:
    xeus::xdebugger_info get_debugger_info() const override;
    std::string get_cell_temporary_file(const std::string& code) const override;
    nl::json render_variable(const nl::json& request);
};

} // namespace xspawn::kernel
