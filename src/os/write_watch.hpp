// Tells that no page of some private memory has been written, without reading any.
// It needs Linux 6.7 and leave to use userfaultfd. Without them, or while pages may be pinned,
// nothing counts as untouched.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace xspawn::os {

class write_watch {
public:
    explicit write_watch(std::string_view memory);
    write_watch(const write_watch&) = delete;
    write_watch& operator=(const write_watch&) = delete;
    ~write_watch();

    // Whether this is the same memory, untouched.
    bool vouches_for(std::string_view memory) const;

private:
    std::string edges() const;

    std::string_view m_memory;
    // Its whole pages. The rest shares pages with other data, and is compared.
    std::uint64_t m_start;
    std::uint64_t m_end;
    std::string m_edges;
    int m_watcher = 0; // The pid, if it is watching.
};

} // namespace xspawn::os
