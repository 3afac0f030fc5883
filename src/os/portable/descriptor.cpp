#include "os/descriptor.hpp"

#include "os/folder.hpp"
#include "os/posix/parts.hpp"

#include <unistd.h>

#include <array>
#include <cstdlib>

namespace xspawn::os {

pipe_ends make_pipe() {
    std::array<int, 2> fds{};
    checked(::pipe(fds.data()), "cannot make a pipe");
    return {not_inherited(fds[0]), not_inherited(fds[1])};
}

descriptor open_socket(int domain, int type) {
    return not_inherited(checked(::socket(domain, type, 0), "cannot make a socket"));
}

descriptor make_memory_file(std::size_t size) {
    auto name = (temporary_root() / "xspawn-XXXXXX").string();
    auto file = not_inherited(checked(::mkstemp(name.data()), "cannot make a temporary file"));
    ::unlink(name.c_str());
    checked(::ftruncate(file.get(), static_cast<off_t>(size)), "cannot size a temporary file");
    return file;
}

} // namespace xspawn::os
