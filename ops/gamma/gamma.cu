#include "gamma/functors.h"
#include "kiln/kernel/elementwise.cuh"

namespace kiln {
namespace {

const Kernel& lgamma_kernel = detail::add_lean_cuda_kernel<functors::Lgamma>("lgamma");
const Kernel& polygamma_kernel = detail::add_lean_cuda_kernel<functors::Polygamma>("polygamma");

}  // namespace
}  // namespace kiln
