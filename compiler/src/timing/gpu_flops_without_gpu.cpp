#include "kiln/detail/stopwatch.h"

namespace kiln::timing {

double gpu_flops(Device /*device*/) { throw Error("this build has no CUDA"); }

}  // namespace kiln::timing
