#include "os/confinement.hpp"

namespace xspawn::os {

void confine() {}

} // namespace xspawn::os
