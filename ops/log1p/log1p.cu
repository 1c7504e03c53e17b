#include "kiln/kernel/elementwise.cuh"
#include "log1p/functors.h"

namespace kiln {
namespace {

const Kernel& log1p_kernel = add_elementwise_cuda_kernel<functors::Log1p>("log1p");

}  // namespace
}  // namespace kiln
