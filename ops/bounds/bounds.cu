#include "bounds/functors.h"
#include "kiln/kernel/elementwise.cuh"

namespace kiln {
namespace {

const Kernel& abs_kernel = add_elementwise_cuda_kernel<functors::Abs>("abs");
const Kernel& abs_grad_kernel = add_elementwise_cuda_kernel<functors::AbsGrad>("abs_grad");
const Kernel& minimum_kernel = add_elementwise_cuda_kernel<functors::Minimum>("minimum");
const Kernel& maximum_kernel = add_elementwise_cuda_kernel<functors::Maximum>("maximum");
const Kernel& clamp_kernel = add_elementwise_cuda_kernel<functors::Clamp>("clamp");
const Kernel& clamp_grad_kernel = add_elementwise_cuda_kernel<functors::ClampGrad>("clamp_grad");
const Kernel& nan_to_num_kernel = detail::add_lean_cuda_kernel<functors::NanToNum, float>("nan_to_num");

}  // namespace
}  // namespace kiln
