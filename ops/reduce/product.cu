#include "reduce/cuda_engine.cuh"
#include "reduce/product.h"

namespace kiln::detail {
namespace {

const Kernel& prod_cuda = add_kernel("prod", cuda_reduction_kernel<Product>(nullptr));

}  // namespace
}  // namespace kiln::detail
