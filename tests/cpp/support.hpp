// What the C++ tests share.
#pragma once

#include "os/folder.hpp"

#include <gmock/gmock.h>

namespace xspawn {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class in_folder : public testing::Test {
protected:
    const std::filesystem::path& folder() const { return m_folder.path(); }

private:
    os::private_folder m_folder{os::temporary_root()};
};

} // namespace xspawn
