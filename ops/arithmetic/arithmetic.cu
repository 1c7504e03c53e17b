#include "arithmetic/functors.h"
#include "kiln/kernel/elementwise.cuh"

namespace kiln {
namespace {

const Kernel& add_kernel = add_elementwise_cuda_kernel<functors::Add>("add");
const Kernel& sub_kernel = add_elementwise_cuda_kernel<functors::Sub>("sub");
const Kernel& mul_kernel = add_elementwise_cuda_kernel<functors::Mul>("mul");
const Kernel& div_kernel = add_elementwise_cuda_kernel<functors::Div>("div");
const Kernel& neg_kernel = add_elementwise_cuda_kernel<functors::Neg>("neg");
const Kernel& lerp_kernel = detail::add_lean_cuda_kernel<functors::Lerp, float>("lerp");

}  // namespace
}  // namespace kiln
