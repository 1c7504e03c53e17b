#include "kiln/kernel/require.h"
#include "nccl_calls.h"

namespace kiln::detail::nccl {

std::string identity_of(Device /*device*/) { return {}; }

void start(Ranks& /*ranks*/, Device /*device*/) { fail("kiln was built without NCCL"); }

void finish() {}

}  // namespace kiln::detail::nccl
