#include "recurrent/operands.h"

namespace kiln::recurrent {

bool suits_gpu(const Problem& /*problem*/, Device /*device*/) { return false; }

}  // namespace kiln::recurrent
