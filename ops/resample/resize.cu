#include "resample/resize.h"

namespace kiln::resize {
namespace {

constexpr int threads = 256;

/// A thread writes `width` neighbours of one entry.
template <class In, class Out, int width>
__global__ void __launch_bounds__(threads)
    resize_kernel(const In* x, Out* y, int64_t count, Sizes sizes, cuda::Divider by_inner, cuda::Divider by_entries) {
  using C = Compute<In>;
  const int64_t first = cuda::thread_index() * width;
  if (first >= count) return;
  const auto [row, column] = by_inner(first);
  const auto [outer, entry] = by_entries(row);
  const In* const line = x + outer * sizes.sources * sizes.inner + column;
  cuda::Pack<C, width> sums = {};
  sizes.attributes.for_each_term<C>(entry, [&](int64_t source, C weight) {
    const auto values = cuda::convert_pack<C>(cuda::load<width>(line + source * sizes.inner));
#pragma unroll
    for (int i = 0; i < width; ++i) sums[i] += weight * values[i];
  });
  cuda::store(y + first, cuda::convert_pack<Out>(sums));
}

void run(const Call& call) {
  const Sizes sizes(call);
  const int64_t count = call.output().numel();
  with_types(call, [&]<class In, class Out>() {
    constexpr int pack = std::max(cuda::pack_size<In>, cuda::pack_size<Out>);
    const bool packs = sizes.inner % pack == 0 && is_aligned(call.input(0), 16) && is_aligned(call.output(), 16);
    cuda::launch(call, packs ? resize_kernel<In, Out, pack> : resize_kernel<In, Out, 1>,
                 {cuda::blocks_for(count, threads * (packs ? pack : 1)), threads}, call.in<In>(0), call.out<Out>(),
                 count, sizes, cuda::Divider(sizes.inner), cuda::Divider(sizes.entries));
  });
}

const Kernel& kernel =
    add_kernel("resize", {.name = "terms", .device = DeviceType::cuda, .run = run, .may_overlap = true});

}  // namespace
}  // namespace kiln::resize
