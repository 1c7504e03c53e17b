// Attention's gradients on the matrix units, in one launch and with no atomics. Some blocks own 64 keys and sum dkey
// and dvalue over the queries; the others own 64 queries and sum dquery over the keys. Both kinds find the weights
// again, which makes seven products of five, but nothing is cleared, accumulated or converted in global memory.
#include "attention/tiles.cuh"

namespace kiln::attention {
namespace {

/// dout . out for a lane's two rows: the diagonal of a square of dots.
template <class Rows>
__device__ __forceinline__ Halves row_dots(const typename Rows::Operand& dout, const Rows& out) {
  const Square dots = out.dots(dout);
  const int row = row_in_half(0), holder = row * 4 + row / 2;
  return {{__shfl_sync(0xFFFFFFFFU, row % 2 == 0 ? dots[0] : dots[1], holder),
           __shfl_sync(0xFFFFFFFFU, row % 2 == 0 ? dots[6] : dots[7], holder)}};
}

/// For a lane's two of the 16 rows from `query` on.
[[maybe_unused]] __device__ __forceinline__ Halves read_log_sums(const Problem& p, Head head, int query) {
  Halves log_sums;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = query + row_in_half(half);
    log_sums[half] = row < static_cast<int>(p.queries) ? p.log_sum.of<const float>(head)(row, 0) : 0.0F;
  }
  return log_sums;
}

template <class T, int Size>
__device__ __forceinline__ void sum_for_queries(const Problem& p, Head head, int first, float scale) {
  using Rows = Strip<T, Size>;
  auto& tiles = Tiles<T, Size>::get();
  const int warp = find_warp(), query = first + warp * side;
  const Sight sight(p, head);
  const auto fetch = [&](int stage, int key) {
    tiles.fetch(stage, warp, p.key.of<const T>(head), p.value.of<const T>(head), key, sight.keys);
  };

  // The block's own rows pass through the stage that is not yet in use.
  tiles.fetch(1, warp, p.query.of<const T>(head), p.dout.of<const T>(head), first, sight.queries);
  tiles.own[warp].fetch(p.out.of<const T>(head), query, sight.queries);
  fetch(0, 0);
  const Halves log_sums = read_log_sums(p, head, query);
  wait_for_fetches();
  const typename Rows::Operand queries = tiles.first[1][warp].operand(), douts = tiles.second[1][warp].operand();
  const Halves out_dots = row_dots(douts, tiles.own[warp]);

  typename Rows::Sums dquery{};
  const int key_end = sight.key_end(query, side);
  stream_tiles(0, sight.key_end(first, tile_rows), fetch, [&](int stage, int start) {
#pragma unroll 1
    for (int i = 0; i < warps && start + i * side < key_end; ++i) {
      const Rows& keys = tiles.first[stage][i];
      Square scores = scaled(keys.dots(queries), scale), slopes = tiles.second[stage][i].dots(douts);
      sight.hide<false>(scores, query, start + i * side);
#pragma unroll
      for (int e = 0; e < 8; ++e)
        slopes[e] = probability(scores[e] - log_sums[half_of(e)]) * (slopes[e] - out_dots[half_of(e)]);
      keys.add_weighted(dquery, slopes);
    }
  });
  tiles.own[warp].write(p.dquery.of<T>(head), query, sight.queries, dquery, {{scale, scale}});
}

/// Here the squares are transposed, with a row for each key, so that they are left operands as they come.
template <class T, int Size>
__device__ __forceinline__ void sum_for_keys(const Problem& p, Head head, int first, float scale) {
  using Rows = Strip<T, Size>;
  auto& tiles = Tiles<T, Size>::get();
  const int warp = find_warp(), key = first + warp * side;
  const Sight sight(p, head);
  Halves log_sums;
  const auto fetch = [&](int stage, int start) {
    tiles.fetch(stage, warp, p.query.of<const T>(head), p.dout.of<const T>(head), start, sight.queries);
    tiles.own[warp].fetch(p.out.of<const T>(head), start + warp * side, sight.queries);
    log_sums = read_log_sums(p, head, start + warp * side);
  };
  // Every warp needs two numbers of each query. The one that fetched it posts them, ahead of the barrier.
  const auto post = [&](int stage) {
    wait_for_fetches();
    const Halves out_dots = row_dots(tiles.second[stage][warp].operand(), tiles.own[warp]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane() % 4 == 0) tiles.of_query[stage][warp * side + row_in_half(half)] = {log_sums[half], out_dots[half]};
    }
  };

  const int begin = sight.is_causal ? first : 0;
  tiles.fetch(1, warp, p.key.of<const T>(head), p.value.of<const T>(head), first, sight.keys);
  fetch(0, begin);
  post(0);
  const typename Rows::Operand keys = tiles.first[1][warp].operand(), values = tiles.second[1][warp].operand();

  typename Rows::Sums dkey{}, dvalue{};
  stream_tiles(begin, sight.queries, fetch, [&](int stage, int start) {
#pragma unroll 1
    for (int i = 0; i < warps; ++i) {
      const int query = start + i * side;
      if (key >= sight.key_end(query, side)) continue;
      const Rows &queries = tiles.first[stage][i], &douts = tiles.second[stage][i];
      Square weights = scaled(queries.dots(keys), scale), slopes = douts.dots(values);
      sight.hide<true>(weights, query, key);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const auto posted = cuda::load<2>(&tiles.of_query[stage][i * side + column_of(e - e % 2)]);
        weights[e] = probability(weights[e] - posted[e % 2].x);
        slopes[e] = weights[e] * (slopes[e] - posted[e % 2].y);
      }
      douts.add_weighted(dvalue, weights);
      queries.add_weighted(dkey, slopes);
    }
    if (start + tile_rows < sight.queries) post(stage ^ 1);
  });
  tiles.own[warp].write(p.dkey.of<T>(head), key, sight.keys, dkey, {{scale, scale}});
  tiles.own[warp].write(p.dvalue.of<T>(head), key, sight.keys, dvalue, {{1, 1}});
}

template <class T, int Size>
__global__ void __launch_bounds__(block_threads, Size == 32   ? 4
                                                 : Size == 64 ? 3
                                                              : 2)
    attend_backward(const Problem p, float scale, unsigned blocks_of_head) {
  if constexpr (is_compiled) {
    const Head head = p.head(blockIdx.x / blocks_of_head);
    const auto block = static_cast<int>(blockIdx.x % blocks_of_head);
    cuda::wait_for_earlier_kernels();
    // Early keys and late queries have the most to do, so they start first.
    if (block < ceil_div(static_cast<int>(p.keys), tile_rows)) {
      sum_for_keys<T, Size>(p, head, block * tile_rows, scale);
    } else {
      sum_for_queries<T, Size>(p, head, (static_cast<int>(blocks_of_head) - 1 - block) * tile_rows, scale);
    }
  }
}

void run(const Call& call) {
  const Problem p = problem_of(call);
  launch_on_tiles(call, p, ceil_div(p.keys, tile_rows) + ceil_div(p.queries, tile_rows),
                  [&]<class T, int Size>() { return attend_backward<T, Size>; });
}

const Kernel& kernel = add_kernel("attention_grad", {.name = "mma",
                                                     .device = DeviceType::cuda,
                                                     .priority = 1,
                                                     .strided = true,
                                                     .accepts = matrix_units_accept,
                                                     .run = run,
                                                     .may_overlap = true});

}  // namespace
}  // namespace kiln::attention
