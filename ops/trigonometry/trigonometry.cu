#include "kiln/kernel/elementwise.cuh"
#include "trigonometry/functors.h"

namespace kiln {
namespace {

const Kernel& tan_kernel = detail::add_lean_cuda_kernel<functors::Tan, float>("tan");
const Kernel& asin_kernel = detail::add_lean_cuda_kernel<functors::Asin, float>("asin");
const Kernel& acos_kernel = detail::add_lean_cuda_kernel<functors::Acos, float>("acos");
const Kernel& atan_kernel = detail::add_lean_cuda_kernel<functors::Atan, float>("atan");
const Kernel& atan2_kernel = detail::add_lean_cuda_kernel<functors::Atan2, float>("atan2");

}  // namespace
}  // namespace kiln
