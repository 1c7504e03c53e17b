#pragma once

#include <bit>
#include <numeric>
#include <utility>

#include "softmax/contiguous_rows.cuh"
#include "softmax/strided_rows.cuh"

/// Picks the kind of row, and the grid, for a row op on a GPU.
namespace kiln::rows {

template <class RowOp, int packs, class T, class... Inputs>
void launch_held(const Call& call, RowOp op, const AroundDim& extent, int64_t span, bool is_aligned, T* out,
                 Inputs... inputs) {
  constexpr int shared_block = 128;  // for rows of a warp or less
  const auto needed = static_cast<unsigned>(ceil_div(span, packs));
  const bool fits_warp = needed <= cuda::warp_size;
  const int lanes =
      static_cast<int>(fits_warp ? std::bit_ceil(needed) : ceil_div(needed, cuda::warp_size) * cuda::warp_size);
  const unsigned threads = fits_warp ? shared_block : lanes;
  cuda::launch(call, apply_to_held_rows<RowOp, packs, T, Inputs...>,
               {cuda::blocks_for(extent.outer, threads / lanes), threads}, op, extent.outer,
               static_cast<int>(extent.size), lanes, cuda::Divider(lanes), is_aligned, out, inputs...);
}

template <class RowOp, class T, class... Inputs>
void launch_contiguous(const Call& call, RowOp op, const AroundDim& extent, bool is_aligned, T* out, Inputs... inputs) {
  constexpr int64_t width = cuda::pack_size<T>;
  constexpr int most_packs = 4;
  // The packs that a row may touch: it starts a multiple of gcd(size, width) into its first.
  const int64_t span = ceil_div(extent.size + width - std::gcd(extent.size, width), width);
  // With twice the packs, two blocks still share a multiprocessor at 16,384 columns, so one loads while the other sums;
  // and rows twice as long are read only once. Only one input of f32 leaves the registers for that.
  if constexpr (std::is_same_v<T, float> && sizeof...(Inputs) == 1) {
    if (span > most_packs * max_row_threads / 2 && span <= 2 * most_packs * max_row_threads)
      return launch_held<RowOp, 2 * most_packs>(call, op, extent, span, is_aligned, out, inputs...);
  }
  if (span <= cuda::warp_size / 2) {
    launch_held<RowOp, 1>(call, op, extent, span, is_aligned, out, inputs...);
  } else if (span <= most_packs * max_row_threads) {
    launch_held<RowOp, most_packs>(call, op, extent, span, is_aligned, out, inputs...);
  } else {
    cuda::launch(call, apply_to_streamed_rows<RowOp, 2, T, Inputs...>,
                 {cuda::blocks_for(extent.outer, 1), max_row_threads}, op, extent.size, is_aligned, out, inputs...);
  }
}

/// More threads share a bundle while the rows are long and the GPU is not full, as long as accesses stay whole sectors.
template <class RowOp, int width, class T, class... Inputs>
void launch_strided(const Call& call, RowOp op, const AroundDim& extent, T* out, Inputs... inputs) {
  const int64_t bundles = extent.outer * extent.inner / width;
  const int64_t narrowest = std::min<int64_t>(32 / (width * sizeof(T)), extent.inner / width);
  const int64_t enough_blocks = 4 * cuda::multiprocessors(call);
  unsigned across = strided_threads;
  while (across / 2 >= narrowest) {
    const int64_t turns = ceil_div(extent.size, strided_threads / across);
    if (turns <= (ceil_div(bundles, across) < enough_blocks ? 4 : 32)) break;
    across /= 2;
  }
  cuda::launch(call, apply_to_strided_rows<RowOp, width, T, Inputs...>,
               {cuda::blocks_for(bundles, across), strided_threads}, op, extent, cuda::Divider(extent.inner), across,
               out, inputs...);
}

template <class RowOp, class T, size_t... I>
void launch_rows(const Call& call, RowOp op, std::index_sequence<I...> /*inputs*/) {
  const AroundDim extent = extent_of(call);
  const bool is_wide = is_aligned(call.output(), 16) && (is_aligned(call.input(I), 16) && ...);
  if (extent.inner == 1) {
    launch_contiguous<RowOp>(call, op, extent, is_wide, call.out<T>(), call.in<T>(I)...);
  } else if (is_wide && extent.inner % cuda::pack_size<T> == 0) {
    launch_strided<RowOp, cuda::pack_size<T>>(call, op, extent, call.out<T>(), call.in<T>(I)...);
  } else {
    launch_strided<RowOp, 1>(call, op, extent, call.out<T>(), call.in<T>(I)...);
  }
}

/// The CUDA kernel of a row op whose inputs and output share one shape and dtype.
template <class RowOp>
void run_on_cuda(const Call& call, RowOp op) {
  with_floating(call.output().dtype(),
                [&]<class T>() { launch_rows<RowOp, T>(call, op, std::make_index_sequence<RowOp::inputs>()); });
}

}  // namespace kiln::rows
