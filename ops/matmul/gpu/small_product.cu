// The kernel `small` of the products, without an epilogue.
#include "kiln/detail/kernel_tools.h"
#include "kiln/detail/stores.cuh"
#include "matmul/gpu/operands.h"
#include "matmul/gpu/small_product.cuh"

namespace kiln::detail::product {
namespace {

template <Loads OfA, Loads OfB, bool Tf32>
__global__ void __launch_bounds__(small_threads, Tf32 ? small_blocks_at_once(OfA, OfB) : 1)
    multiply_small(const Arguments p, const PlainStore<float> store) {
  small::multiply<OfA, OfB, Tf32, false, 1>(p, store);
}

using SmallKernel = void (*)(Arguments, PlainStore<float>);

template <Loads OfA>
constexpr SmallKernel tf32_kernels[] = {multiply_small<OfA, Loads::along_terms, true>,
                                        multiply_small<OfA, Loads::along_lines, true>,
                                        multiply_small<OfA, Loads::single, true>};

SmallKernel small_kernel_for(const Gemm& gemm) {
  if (!allow_tf32()) return multiply_small<Loads::single, Loads::single, false>;
  constexpr const SmallKernel* by_a[] = {tf32_kernels<Loads::along_terms>, tf32_kernels<Loads::along_lines>,
                                         tf32_kernels<Loads::single>};
  return by_a[static_cast<int>(loads_of_a(gemm))][static_cast<int>(loads_of_b(gemm))];
}

void run_small(const Call& call) {
  const Gemm gemm = gemm_of(call).value();
  const dim3 blocks(cuda::blocks_for(gemm.n, small_tile), cuda::blocks_for(gemm.m, small_tile));
  const PlainStore<float> store{call.out<float>(), gemm.c.alignment == 16 && gemm.n % 4 == 0};
  cuda::launch_early(call, small_kernel_for(gemm), {blocks, small_threads}, arguments_of(call, gemm), store);
}

bool small_accepts(const Call& call) {
  const auto gemm = gemm_of(call);
  return gemm && gemm->dtype == DType::f32 && gemm->m <= 1 << 20 && fits_arguments(*gemm);
}

bool small_suits(const Call& call) {
  if (!allow_tf32() || gpu::properties(call.device()).compute_capability < 80) return false;
  const auto gemm = gemm_of(call);
  return gemm && is_small(*gemm);
}

const bool has_small_kernels = [] {
  for (const char* op : product_ops) {
    add_kernel(op, {.name = "small",
                    .device = DeviceType::cuda,
                    .priority = 20,
                    .strided = true,
                    .accepts = small_accepts,
                    .suits = small_suits,
                    .run = run_small,
                    .may_overlap = true,
                    .has_epilogue = true});
  }
  return true;
}();

}  // namespace
}  // namespace kiln::detail::product
