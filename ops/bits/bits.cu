#include "bits/functors.h"
#include "kiln/kernel/elementwise.cuh"

namespace kiln {
namespace {

const Kernel& bitwise_and_kernel = detail::add_lean_cuda_kernel<functors::BitwiseAnd, bool>("bitwise_and");
const Kernel& bitwise_or_kernel = detail::add_lean_cuda_kernel<functors::BitwiseOr, bool>("bitwise_or");
const Kernel& bitwise_xor_kernel = detail::add_lean_cuda_kernel<functors::BitwiseXor, bool>("bitwise_xor");
const Kernel& bitwise_left_shift_kernel =
    detail::add_lean_cuda_kernel<functors::BitwiseLeftShift>("bitwise_left_shift");
const Kernel& bitwise_right_shift_kernel =
    detail::add_lean_cuda_kernel<functors::BitwiseRightShift>("bitwise_right_shift");

}  // namespace
}  // namespace kiln
