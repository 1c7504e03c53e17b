// A team of up to 32 threads takes one dot product, a pack for each thread at a time.
#include <bit>

#include "index/selected_dots.h"
#include "kiln/detail/early_launch.cuh"

namespace kiln::detail {
namespace {

constexpr int dot_threads = 256;

template <class T, int Width>
__global__ void __launch_bounds__(dot_threads)
    selected_dots_kernel(const __grid_constant__ SelectedDots<T> dots, int lanes, cuda::Divider by_heads) {
  cuda::wait_for_earlier_kernels();
  using C = Compute<T>;
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  const int64_t own = cuda::thread_index() >> (__ffs(lanes) - 1);
  const auto [entry, head] = by_heads(min(own, dots.count - 1));
  const T *a = dots.vector_of(0, entry, head), *b = dots.vector_of(1, entry, head);
  const int64_t end = a != nullptr && b != nullptr ? dots.size : 0;
  C total = 0;
#pragma unroll 2
  for (int64_t at = lane * Width; at < end; at += lanes * Width) {
    const auto left = cuda::convert_pack<C>(cuda::load<Width>(a + at));
    const auto right = cuda::convert_pack<C>(cuda::load<Width>(b + at));
#pragma unroll
    for (int i = 0; i < Width; ++i) total += left[i] * right[i];
  }
  total = cuda::warp_reduce(total, cuda::Plus(), lanes);
  if (own < dots.count && lane == 0) dots.out[own] = convert<T>(total);
}

void launch_selected_dots(const Call& call) {
  with_floating(call.output().dtype(), [&]<class T>() {
    constexpr int wide = cuda::pack_size<T>;
    const SelectedDots<T> dots(call);
    const bool is_packed = dots.size % wide == 0 && is_aligned(call.input(0), 16) && is_aligned(call.input(2), 16);
    const int64_t packs = dots.size / (is_packed ? wide : 1);
    const auto lanes = static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(packs / 2, cuda::warp_size)));
    cuda::launch_early(call, is_packed ? selected_dots_kernel<T, wide> : selected_dots_kernel<T, 1>,
                       {cuda::blocks_for(dots.count * lanes, dot_threads), dot_threads}, dots, lanes,
                       cuda::Divider(dots.heads));
  });
}

const Kernel& selected_dots_cuda = add_kernel(
    "selected_dots", {.name = "teams", .device = DeviceType::cuda, .run = launch_selected_dots, .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
