#include "activation/ramps.h"
#include "kiln/kernel/elementwise.cuh"

namespace kiln {
namespace {

const Kernel& softplus_kernel = detail::add_lean_cuda_kernel<functors::Softplus, float, BFloat16>("softplus");
const Kernel& softplus_grad_kernel =
    detail::add_lean_cuda_kernel<functors::SoftplusGrad, float, BFloat16>("softplus_grad");
const Kernel& elu_kernel = detail::add_lean_cuda_kernel<functors::Elu, float, BFloat16>("elu");
const Kernel& elu_grad_kernel = detail::add_lean_cuda_kernel<functors::EluGrad, float, BFloat16>("elu_grad");

}  // namespace
}  // namespace kiln
