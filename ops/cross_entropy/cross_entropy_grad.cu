#include "cross_entropy/cross_entropy.h"
#include "kiln/detail/early_launch.cuh"
#include "softmax/contiguous_rows.cuh"

/// With the normalisers at hand the gradient needs no reduction: each logit is read once, and its gradient written.
namespace kiln::entropy {
namespace {

using namespace cuda;

constexpr int threads = 128;
constexpr int row_packs = 2;    // in flight for each thread in [rows, classes]
constexpr int plane_batch = 4;  // likewise, down the classes of a spatial layout

/// Where `target` lies among `count` classes from `first` on, or -1.
__device__ __forceinline__ int slot_of(int64_t target, int64_t first, int count) {
  const uint64_t slot = static_cast<uint64_t>(target) - static_cast<uint64_t>(first);
  return slot < static_cast<uint64_t>(count) ? static_cast<int>(slot) : -1;
}

/// One row as a pack sees it. The pack starts at `column`, which is negative if the row begins inside it.
template <class T, bool by_weight>
struct RowInPack {
  using C = Compute<T>;

  RowGradient<C> gradient;
  int64_t row, column;
  int target_slot;

  __device__ __forceinline__ static RowInPack at(const Gradient<T>& op, int64_t row, int64_t column, C scale) {
    const int64_t target = op.targets.values[row];
    return {op.of_row(row, target, scale), row, column, slot_of(target, column, pack_size<T>)};
  }

  /// The gradient of the pack's element `i`. Past the row's end it means nothing.
  __device__ __forceinline__ C operator()(const Gradient<T>& op, int i, C x) const {
    return gradient(x, by_weight ? op.weight(min(column + i, op.targets.classes - 1)) : C{1}, i == target_slot);
  }
};

/// For [rows, classes] of any width. The tensors are cut into aligned packs with no regard to rows. A pack is first
/// taken to lie within one row; each later row that begins inside it then replaces the rest.
template <class T, bool by_weight>
__global__ void __launch_bounds__(threads) write_rows(Gradient<T> op, Divider by_classes, bool is_aligned) {
  cuda::wait_for_earlier_kernels();
  using C = Compute<T>;
  using Part = rows::Stretch<T, row_packs>;
  using Row = RowInPack<T, by_weight>;
  constexpr int64_t length = threads * row_packs * Part::width;
  const int64_t classes = op.targets.classes;
  const int64_t origin = blockIdx.x * length;
  const int end = static_cast<int>(min(op.targets.count * classes - origin, length));
  const Part part{origin, 0, end, static_cast<int>(threadIdx.x), threads, is_aligned};

  const auto x = part.read(op.logits, C{0});
  const C scale = op.scale();
  Row first[row_packs];
#pragma unroll
  for (int j = 0; j < row_packs; ++j) {
    const auto [row, column] = by_classes(origin + min(part.start_of(j), end - 1));
    first[j] = Row::at(op, row, column, scale);
  }
#pragma unroll
  for (int j = 0; j < row_packs; ++j) {
    if (part.start_of(j) >= end) return;
    Pack<C, Part::width> wide;
#pragma unroll
    for (int i = 0; i < Part::width; ++i) wide[i] = first[j](op, i, x.get(j, i));
    int64_t row = first[j].row + 1;
#pragma unroll 1
    for (int64_t begin = classes - first[j].column; begin < Part::width && row < op.targets.count;
         begin += classes, ++row) {
      const Row next = Row::at(op, row, -begin, scale);
#pragma unroll
      for (int i = 1; i < Part::width; ++i) {
        if (i >= static_cast<int>(begin)) wide[i] = next(op, i, x.get(j, i));
      }
    }
    part.write_pack(op.dx, j, wide);
  }
}

/// For [outer, classes, inner]. A thread holds `width` neighbouring rows, and walks down the classes of its block's
/// share (along y), a pack in each plane.
template <class T, int width>
__global__ void __launch_bounds__(threads) write_planes(Gradient<T> op, Divider by_inner, int64_t share) {
  using C = Compute<T>;
  using Bits = Word<sizeof(T) * width>;  // split only once the whole batch is in flight
  const int64_t position = thread_index() * width;
  if (position >= op.targets.count) return;
  const int64_t inner = op.targets.inner;
  const int64_t first_class = blockIdx.y * share;
  const int planes = static_cast<int>(min(share, op.targets.classes - first_class));
  const C scale = op.scale();
  RowGradient<C> gradient[width];
  int target_plane[width];
#pragma unroll
  for (int i = 0; i < width; ++i) {
    const int64_t target = __ldg(op.targets.values + position + i);
    gradient[i] = op.of_row(position + i, target, scale);
    target_plane[i] = slot_of(target, first_class, planes);
  }
  const auto [sample, place] = by_inner(position);
  const int64_t start = (sample * op.targets.classes + first_class) * inner + place;
  for (int first = 0; first < planes; first += plane_batch) {
    Bits loaded[plane_batch];
#pragma unroll
    for (int j = 0; j < plane_batch; ++j)
      loaded[j] = *reinterpret_cast<const Bits*>(op.logits + start + min(first + j, planes - 1) * inner);
#pragma unroll
    for (int j = 0; j < plane_batch; ++j) {
      const int plane = first + j;
      if (plane >= planes) return;
      const C weight = op.spreads_by_weight() ? op.weight(first_class + plane) : C{1};
      const auto x = detail::bit_cast<Pack<T, width>>(loaded[j]);
      Pack<C, width> wide;
#pragma unroll
      for (int i = 0; i < width; ++i) wide[i] = gradient[i](convert<C>(x[i]), weight, plane == target_plane[i]);
      store(op.dx + start + plane * inner, convert_pack<T>(wide));
    }
  }
}

/// The classes are shared out only as far as it takes to fill the GPU, since each share sets up its rows again.
template <class T, int width>
void launch_planes(const Call& call, const Gradient<T>& op) {
  const int64_t packs = op.targets.count / width;
  const int64_t shares = std::min<int64_t>(ceil_div(int64_t{512} * multiprocessors(call), packs), 65535);
  const int64_t share = std::max<int64_t>(ceil_div(op.targets.classes, shares), plane_batch);
  const dim3 blocks(blocks_for(packs, threads), blocks_for(op.targets.classes, share));
  launch(call, write_planes<T, width>, {blocks, threads}, op, Divider(op.targets.inner), share);
}

void run(const Call& call) {
  const bool is_wide = is_aligned(call.output(), 16) && is_aligned(call.input(3), 16);
  with_floating(call.output().dtype(), [&]<class T>() {
    const Gradient<T> op(call);
    if (op.targets.inner == 1) {
      const unsigned blocks = blocks_for(call.output().numel(), threads * row_packs * pack_size<T>);
      cuda::launch_early(call, op.spreads_by_weight() ? write_rows<T, true> : write_rows<T, false>, {blocks, threads},
                         op, Divider(op.targets.classes), is_wide);
    } else if (is_wide && op.targets.inner % pack_size<T> == 0) {
      launch_planes<T, pack_size<T>>(call, op);
    } else {
      launch_planes<T, 1>(call, op);
    }
  });
}

const Kernel& fused_kernel =
    add_kernel("cross_entropy_grad",
               {.name = "rows", .device = DeviceType::cuda, .run = run, .may_overlap = true, .may_fuse = true});

}  // namespace
}  // namespace kiln::entropy
