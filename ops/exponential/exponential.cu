#include "exponential/functors.h"
#include "kiln/kernel/elementwise.cuh"

namespace kiln {
namespace {

const Kernel& exp_kernel = add_elementwise_cuda_kernel<functors::Exp>("exp");
const Kernel& log_kernel = add_elementwise_cuda_kernel<functors::Log>("log");
const Kernel& pow_kernel = add_elementwise_cuda_kernel<functors::Pow>("pow");
const Kernel& expm1_kernel = detail::add_lean_cuda_kernel<functors::Expm1, float>("expm1");
const Kernel& log2_kernel = detail::add_lean_cuda_kernel<functors::Log2, float>("log2");
const Kernel& small_pow_kernel = add_elementwise_cuda_kernel<functors::SmallPow>("small_pow");

}  // namespace
}  // namespace kiln
