#include "reduce/cuda_engine.cuh"
#include "reduce/statistics.h"

namespace kiln::detail {
namespace {

const Kernel& var_cuda = add_kernel("var", cuda_reduction_kernel<Variance>(variance_mode));
const Kernel& std_cuda = add_kernel("std", cuda_reduction_kernel<Variance>(variance_mode));
const Kernel& logsumexp_cuda = add_kernel("logsumexp", cuda_reduction_kernel<LogSumExp>(nullptr));

}  // namespace
}  // namespace kiln::detail
