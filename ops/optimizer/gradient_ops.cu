#include "kiln/detail/gradient_ops.h"
#include "optimizer/many_tensors.cuh"

namespace kiln::optim::gradients {
namespace {

using cuda::Pack;

/// A thread takes 16 bytes from each of this many tiles, and has all its loads in flight together.
constexpr int tiles = 4;
constexpr int64_t bytes_per_block = int64_t{tiles} * threads * 16;

/// A span has 16 bytes, so that these tables stay under 4 KB.
constexpr int capacity = 192;

template <class T>
using Spans = Table<Span<T>, capacity>;

/// What this thread's block covers.
template <class T>
struct Share {
  static constexpr int n = cuda::pack_size<T>;

  Span<T> span;
  int64_t first_tile;

  __device__ __forceinline__ explicit Share(const Spans<T>& table) {
    const int owner = table.owner_of_block();
    span = table.targets[owner];
    first_tile = int64_t{blockIdx.x - table.first_block[owner]} * tiles;
  }

  __device__ __forceinline__ Run<n> run(int tile) const {
    return {first_tile + tile, span.size, reinterpret_cast<uintptr_t>(span.values) % 16 == 0};
  }

  __device__ __forceinline__ void load(Pack<T, n> (&packs)[tiles]) const {
#pragma unroll
    for (int tile = 0; tile < tiles; ++tile) packs[tile] = run(tile).load(span.values);
  }
};

template <class T, class Launch>
void for_each_table_of(const Call& call, size_t first, const Launch& launch) {
  for_each_table<Span<T>, capacity>(
      call.inputs().size() - first, bytes_per_block / sizeof(T),
      [&](size_t i) { return Span<T>::of(call.input(first + i)); }, launch);
}

/// Each block leaves its total in `totals`, after those of earlier launches. The last launch gets `result`, and its
/// last block combines all totals in a fixed order.
template <class T>
__global__ void __launch_bounds__(threads)
    norm_kernel(const __grid_constant__ Spans<T> table, TotalNorm norm, double* totals, int64_t earlier,
                Compute<T>* result, unsigned* ticket) {
  using C = Compute<T>;
  constexpr int n = cuda::pack_size<T>;
  const Share<T> share(table);
  C own = 0;
  if (norm.kind == TotalNorm::Kind::squares) {
    Pack<T, n> packs[tiles];
    share.load(packs);
#pragma unroll
    for (int i = 0; i < tiles * n; ++i) {
      const C value = convert<C>(packs[i / n][i % n]);
      own += value * value;
    }
  } else {  // a plain loop, which holds one copy of pow's code
    const int64_t first = share.first_tile * threads * n;
    const int64_t end = math::min<int64_t>(first + tiles * threads * n, share.span.size);
#pragma unroll 1
    for (int64_t i = first + threadIdx.x; i < end; i += threads)
      own = norm(own, norm.term(convert<C>(share.span.values[i])));
  }
  own = cuda::block_reduce(own, C(0), norm);
  if (threadIdx.x == 0) totals[earlier + blockIdx.x] = own;
  if (result == nullptr || !cuda::is_last_block(ticket, gridDim.x)) return;

  double total = 0;
  for (int64_t i = threadIdx.x; i < earlier + gridDim.x; i += threads) total = norm(total, totals[i]);
  total = cuda::block_reduce(total, 0.0, norm);
  if (threadIdx.x == 0) *result = convert<C>(norm.finish(total));
}

int64_t block_count(const Call& call) {
  int64_t count = 0;
  for (const Tensor& input : call.inputs()) count += cuda::blocks_for(input.nbytes(), bytes_per_block);
  return count;
}

void norm_on_gpu(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() {
    const int64_t all = block_count(call);
    int64_t earlier = 0;
    for_each_table_of<T>(call, 0, [&](const Spans<T>& table) {
      Compute<T>* const result = earlier + table.blocks() == all ? call.out<Compute<T>>() : nullptr;
      cuda::launch(call, norm_kernel<T>, {table.blocks(), threads}, table, call.attrs<TotalNorm>(),
                   call.scratch<double>(), earlier, result, call.tickets());
      earlier += table.blocks();
    });
  });
}

/// Threads that find an overflow all write the same value to the flags, which no thread reads.
template <class Rewrite, class T, class Bound>
__global__ void __launch_bounds__(threads) rewrite_kernel(const __grid_constant__ Spans<T> table, Bound bound) {
  using C = Compute<T>;
  constexpr int n = cuda::pack_size<T>;
  const auto functor = bound.template start<C>();
  if (functor.is_idle) return;
  const Share<T> share(table);
  Pack<T, n> packs[tiles];
  share.load(packs);
  [[maybe_unused]] bool overflowed = false;
#pragma unroll
  for (int tile = 0; tile < tiles; ++tile) {
#pragma unroll
    for (int i = 0; i < n; ++i) {
      const C result = functor(convert<C>(packs[tile][i]));
      overflowed |= !is_finite(result);
      packs[tile][i] = convert<T>(result);
    }
    share.run(tile).store(share.span.values, packs[tile]);
  }
  if constexpr (Rewrite::reports_overflow) {
    if (overflowed) bound.report_overflow();
  }
}

template <class Rewrite, class T>
void launch_rewrite(const Call& call) {
  auto bound = call.attrs<Rewrite>().bind(call);
  const auto kernel = rewrite_kernel<Rewrite, T, decltype(bound)>;
  for_each_table_of<T>(call, Rewrite::leading, [&](const Spans<T>& table) {
    cuda::launch(call, kernel, {table.blocks(), threads}, table, bound);
  });
}

template <class Rewrite>
void rewrite_on_gpu(const Call& call) {
  with_floating(call.input(Rewrite::leading).dtype(), [&]<class T>() { launch_rewrite<Rewrite, T>(call); });
}

template <class T>
__global__ void update_scale_kernel(UpdateScale update, T* scale, int64_t* finite_steps, bool* overflowed, T* losses) {
  update(scale, finite_steps, overflowed, losses);
}

void update_scale_on_gpu(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() {
    cuda::launch(call, update_scale_kernel<T>, {1, 1}, call.attrs<UpdateScale>(), call.input(0).data<T>(),
                 call.input(1).data<int64_t>(), call.input(2).data<bool>(), call.input(3).data<T>());
  });
}

size_t norm_scratch(const Call& call) { return block_count(call) * sizeof(double); }

const Kernel& total_norm_kernel = add_flat_kernels(TotalNorm::op, are_all_dense, norm_on_gpu, norm_scratch);
const Kernel& clip_norm_kernel = add_flat_kernels(ClipNorm::op, are_all_dense, rewrite_on_gpu<ClipNorm>);
const Kernel& clip_value_kernel = add_flat_kernels(ClipValue::op, are_all_dense, rewrite_on_gpu<ClipValue>);
const Kernel& unscale_kernel = add_flat_kernels(Unscale::op, are_all_dense, rewrite_on_gpu<Unscale>);
const Kernel& scale_kernel = add_kernel(
    UpdateScale::op, {.name = "scalar", .device = DeviceType::cuda, .run = update_scale_on_gpu, .may_overlap = true});

}  // namespace
}  // namespace kiln::optim::gradients
