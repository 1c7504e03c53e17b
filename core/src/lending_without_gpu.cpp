#include "kiln/detail/lending.h"

namespace kiln::detail {

void wait_quietly(Device /*gpu*/) noexcept {}

}  // namespace kiln::detail
