#include "activation/gates.h"
#include "kiln/kernel/elementwise.cuh"

namespace kiln {
namespace {

const Kernel& sigmoid_kernel = add_elementwise_cuda_kernel<functors::Sigmoid>("sigmoid");
const Kernel& sigmoid_grad_kernel = add_elementwise_cuda_kernel<functors::SigmoidGrad>("sigmoid_grad");
const Kernel& silu_kernel = add_elementwise_cuda_kernel<functors::Silu>("silu");
const Kernel& silu_grad_kernel = add_elementwise_cuda_kernel<functors::SiluGrad>("silu_grad");
const Kernel& gelu_kernel = add_elementwise_cuda_kernel<functors::Gelu>("gelu");
const Kernel& gelu_grad_kernel = add_elementwise_cuda_kernel<functors::GeluGrad>("gelu_grad");
const Kernel& gelu_tanh_kernel = add_elementwise_cuda_kernel<functors::GeluTanh>("gelu_tanh");
const Kernel& gelu_tanh_grad_kernel = add_elementwise_cuda_kernel<functors::GeluTanhGrad>("gelu_tanh_grad");
const Kernel& mish_kernel = detail::add_lean_cuda_kernel<functors::Mish, float, BFloat16>("mish");
const Kernel& mish_grad_kernel = detail::add_lean_cuda_kernel<functors::MishGrad, float, BFloat16>("mish_grad");
const Kernel& hardswish_kernel = detail::add_lean_cuda_kernel<functors::Hardswish, float, BFloat16>("hardswish");
const Kernel& hardswish_grad_kernel =
    detail::add_lean_cuda_kernel<functors::HardswishGrad, float, BFloat16>("hardswish_grad");

}  // namespace
}  // namespace kiln
