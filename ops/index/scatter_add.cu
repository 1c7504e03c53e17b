// For short lines: a thread takes an entry and searches its line for the others that name its place. The first of them
// adds up all, so no atomics are needed. Long lines are sorted instead: see `add_by_index` in gather.cpp.
#include "index/gather.h"

namespace kiln::detail {
namespace {

constexpr int search_threads = 256;

/// The index and the source are [outer, count, inner].
template <class T>
__global__ void __launch_bounds__(search_threads) search_kernel(const T* __restrict__ source, T* out, Selection index,
                                                                cuda::Divider by_count, cuda::Divider by_inner) {
  const int64_t own = cuda::thread_index();
  if (own >= index.outer * index.count * index.inner) return;
  const int64_t row = index.checked(own);
  if (row == index.size) return;
  const auto [rest, inner] = by_inner(own);
  const auto [outer, place] = by_count(rest);
  Compute<T> total = 0;
  for (int64_t i = 0, at = own - place * index.inner; i < index.count; ++i, at += index.inner) {
    if (index[at] != row) continue;
    if (i < place) return;
    total += convert<Compute<T>>(source[at]);
  }
  T& sum = out[(outer * index.size + row) * index.inner + inner];
  sum = convert<T>(convert<Compute<T>>(sum) + total);
}

void search_lines(const Call& call) {
  const Selection index = scatter_selection(call);
  start_from_input(call);
  with_dtype(call.output().dtype(), [&]<class T>() {
    cuda::launch(call, search_kernel<T>, {cuda::blocks_for(call.input(1).numel(), search_threads), search_threads},
                 call.in<T>(0), call.out<T>(), index, cuda::Divider(index.count), cuda::Divider(index.inner));
  });
}

const Kernel& search_cuda =
    add_kernel("scatter_add", {.name = "search", .device = DeviceType::cuda, .run = search_lines, .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
