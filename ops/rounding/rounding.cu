#include "kiln/kernel/elementwise.cuh"
#include "rounding/functors.h"

namespace kiln {
namespace {

const Kernel& sign_kernel = detail::add_lean_cuda_kernel<functors::Sign, float>("sign");
const Kernel& floor_kernel = detail::add_lean_cuda_kernel<functors::Floor, float>("floor");
const Kernel& ceil_kernel = detail::add_lean_cuda_kernel<functors::Ceil, float>("ceil");
const Kernel& round_kernel = detail::add_lean_cuda_kernel<functors::Round, float>("round");
const Kernel& remainder_kernel = detail::add_lean_cuda_kernel<functors::Remainder, float>("remainder");

}  // namespace
}  // namespace kiln
