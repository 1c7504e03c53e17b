#include "kiln/detail/early_launch.cuh"
#include "nll_loss/nll_loss.h"

namespace kiln::nll {
namespace {

using namespace cuda;

constexpr int threads = 128;
constexpr int packs_in_flight = 4;

/// Stores the pack that starts at `column` of `row`. It may hold gradients, reach into later rows, or pass the end.
template <class T>
__device__ __forceinline__ void write_mixed_pack(T* to, const Targets& targets, const Upstream<T>& upstream,
                                                 Compute<T> shared, int64_t row, int64_t column) {
  constexpr int width = pack_size<T>;
  Pack<T, width> pack{};
  int64_t row_start = -column;  // from the start of the pack
#pragma unroll 1
  for (; row_start < width && row < targets.count; row_start += targets.classes, ++row) {
    const int64_t target = __ldg(targets.values + row);
    if (!targets.counts(target) || static_cast<uint64_t>(row_start + target) >= width) continue;
    const T gradient = upstream.gradient(row, target, shared);
    const int slot = static_cast<int>(row_start + target);
#pragma unroll
    for (int i = 0; i < width; ++i) pack[i] = i == slot ? gradient : pack[i];
  }
  if (row_start >= width) return store(to, pack);
#pragma unroll
  for (int i = 0; i < width; ++i) {
    if (i < row_start) to[i] = pack[i];
  }
}

/// For [rows, classes] of any width. The gradient is cut into aligned packs with no regard to rows. In a wide one
/// nearly every pack lies within a row and misses its target, and those must cost few instructions to keep up with
/// memory; so `Index` has 32 bits where that is enough.
template <class T, class Index, int packs>
__global__ void __launch_bounds__(threads)
    write_rows(T* __restrict__ dx, Targets targets, Upstream<T> upstream, Divider by_classes) {
  constexpr int width = pack_size<T>;
  const auto classes = static_cast<Index>(targets.classes);
  const auto size = static_cast<Index>(targets.count) * classes;
  const Index first = (Index{blockIdx.x} * packs * threads + threadIdx.x) * width;
  Divider::Result<Index> start[packs];
  int64_t target[packs];
#pragma unroll
  for (int j = 0; j < packs; ++j) {
    start[j] = by_classes(min(first + j * threads * width, size - 1));
    target[j] = __ldg(targets.values + start[j].quotient);
  }
  const auto shared = upstream.shared_factor();
#pragma unroll
  for (int j = 0; j < packs; ++j) {
    const Index at = first + j * threads * width;
    if (at >= size) return;
    const auto [row, column] = start[j];
    if (column + width <= classes && static_cast<uint64_t>(target[j]) - column >= width) {
      store(dx + at, Pack<T, width>{});
    } else {
      write_mixed_pack(dx + at, targets, upstream, shared, row, column);
    }
  }
}

/// For [outer, classes, inner]. A thread holds the gradients of `width` neighbouring targets, and walks down the
/// classes of its block's share (along y), storing one pack in each plane.
template <class T, int width>
__global__ void __launch_bounds__(threads)
    write_planes(T* __restrict__ dx, Targets targets, Upstream<T> upstream, Divider by_inner, int64_t share) {
  const int64_t position = thread_index() * width;
  wait_for_earlier_kernels();
  if (position >= targets.count) return;
  const auto target = load<width>(targets.values + position);
  const auto shared = upstream.shared_factor();
  const int64_t first_class = blockIdx.y * share;
  const int planes = static_cast<int>(min(share, targets.classes - first_class));

  int plane_of[width];
  Pack<T, width> gradient{};
#pragma unroll
  for (int i = 0; i < width; ++i) {
    const bool is_here = targets.counts(target[i]) && target[i] >= first_class && target[i] < first_class + planes;
    plane_of[i] = is_here ? static_cast<int>(target[i] - first_class) : -1;
    // Loading for a stand-in class takes no branch, so that all the weights are in flight together.
    gradient[i] = upstream.gradient(position + i, is_here ? target[i] : 0, shared);
  }
  const auto [sample, place] = by_inner(position);
  T* to = dx + (sample * targets.classes + first_class) * targets.inner + place;
  for (int plane = 0; plane < planes; ++plane, to += targets.inner) {
    Pack<T, width> pack;
#pragma unroll
    for (int i = 0; i < width; ++i) pack[i] = plane_of[i] == plane ? gradient[i] : T{};
    store(to, pack);
  }
}

/// About as many threads as the GPU runs at once.
int64_t full_grid(const Call& call) { return int64_t{2048} * multiprocessors(call); }

template <class T>
void launch_rows(const Call& call, const Targets& targets) {
  const int64_t size = call.output().numel();
  const auto launch_with = [&]<class Index, int packs>() {
    launch(call, write_rows<T, Index, packs>, {blocks_for(size, packs * threads * pack_size<T>), threads},
           call.out<T>(), targets, Upstream<T>(call), Divider(targets.classes));
  };
  if (size <= full_grid(call) * pack_size<T>) {
    launch_with.template operator()<uint32_t, 1>();
  } else if (size <= INT32_MAX) {
    launch_with.template operator()<uint32_t, packs_in_flight>();
  } else {
    launch_with.template operator()<int64_t, packs_in_flight>();
  }
}

/// The classes are shared out only as far as it takes to fill the GPU, since each share reads the targets again.
template <class T, int width>
void launch_planes(const Call& call, const Targets& targets) {
  const int64_t packs = targets.count / width;
  const int64_t share = ceil_div(targets.classes, std::min<int64_t>(ceil_div(full_grid(call), packs), 65535));
  const dim3 blocks(blocks_for(packs, threads), blocks_for(targets.classes, share));
  launch_early(call, write_planes<T, width>, {blocks, threads}, call.out<T>(), targets, Upstream<T>(call),
               Divider(targets.inner), share);
}

void run(const Call& call) {
  const Targets targets = targets_of_grad(call);
  const bool is_wide = is_aligned(call.output(), 16);
  with_floating(call.output().dtype(), [&]<class T>() {
    if (is_wide && targets.inner == 1) {
      launch_rows<T>(call, targets);
    } else if (is_wide && targets.inner % pack_size<T> == 0 && is_aligned(call.input(1), 16)) {
      launch_planes<T, pack_size<T>>(call, targets);
    } else {
      launch_planes<T, 1>(call, targets);
    }
  });
}

const Kernel& one_pass_kernel =
    add_kernel("nll_loss_grad",
               {.name = "one_pass", .device = DeviceType::cuda, .run = run, .may_overlap = true, .may_fuse = true});

}  // namespace
}  // namespace kiln::nll
