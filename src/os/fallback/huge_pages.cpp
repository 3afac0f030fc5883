#include "os/huge_pages.hpp"

namespace xspawn::os {

void merge_into_huge_pages(const std::function<bool()>& /*may_go_on*/) {}

void merge_file_into_huge_pages(const std::filesystem::path& /*path*/,
                                const std::function<bool()>& /*may_go_on*/) {}

} // namespace xspawn::os
