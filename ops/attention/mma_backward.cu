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

/// One part of `log_sum`, for a lane's two of the 16 rows from `query` on.
[[maybe_unused]] __device__ __forceinline__ Halves read_log_sums(const Sight& sight, int query, int part) {
  Halves log_sums;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = query + row_in_half(half);
    log_sums[half] = row < sight.queries ? sight.p.log_sum.of<const float>(sight.head)(row, part) : 0.0F;
  }
  return log_sums;
}

/// The weights of a square after dropout, and the gradient of its scaled dot products. Both lack a constant factor.
template <class V, bool Transposed>
struct Slopes {
  Square weights, slopes;

  /// `of_query(e)` gives an element's `log_sum` and dout . out, `offset(e)` its offset, and `dweights()` the square of
  /// dout . value. Returns false, with half of the work or less done, if all weights are 0.
  template <class OfQuery, class Offset, class Dweights>
  __device__ __forceinline__ bool find(const Sight& sight, const Place& at, const Square& scores,
                                       const OfQuery& of_query, const Offset& offset, const Dweights& dweights) {
    const Problem& p = sight.p;
    weights = scores;
    unsigned filled = 0;
    if (V::is_general && p.has_mask_or_bias()) {
      filled = sight.adjust<typename V::Element, Transposed>(weights, at.query, at.key);
      bool are_negligible = !p.dscores.exists() || Transposed;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        weights[e] -= offset(e);
        are_negligible &= weights[e] - of_query(e).x < negligible_score;
      }
      if (__all_sync(0xFFFFFFFFU, are_negligible) != 0) return false;
    }

    slopes = dweights();
    sight.hide<Transposed>(weights, at.query, at.key);
    drop(sight, at, slopes);
    const float kept_scale = V::is_general ? static_cast<float>(p.kept_scale) : 1.0F;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float2 known = of_query(e);
      weights[e] = probability(weights[e] - known.x);
      slopes[e] = weights[e] * (kept_scale * slopes[e] - known.y);
    }
    if constexpr (Transposed) drop(sight, at, weights);
    if constexpr (V::is_general && !Transposed) write_dscores(sight, at);
    if (V::is_general && p.mask.exists()) {
#pragma unroll
      for (int e = 0; e < 8; ++e) slopes[e] = (filled >> e & 1U) != 0 ? 0.0F : slopes[e];
    }
    return true;
  }

 private:
  __device__ __forceinline__ static void drop(const Sight& sight, const Place& at, Square& square) {
    if (V::is_general && sight.p.kept.exists()) Tiles<V>::get().template drop<Transposed>(square, at);
  }

  __device__ __forceinline__ void write_dscores(const Sight& sight, const Place& at) const {
    if (!sight.p.dscores.exists()) return;
    const Matrix<float> dscores = sight.p.dscores.of<float>(sight.head);
    for_each_pair<false>(at.query, at.key, [&](int e, int i, int j) {
      if (i < sight.queries && j < sight.keys) dscores(i, j) = slopes[e];
    });
  }
};

template <class V>
__device__ __forceinline__ void sum_for_queries(const Sight& sight, int first, float scale) {
  using Rows = typename V::Rows;
  const Problem& p = sight.p;
  auto& tiles = Tiles<V>::get();
  const int warp = find_warp(), query = first + warp * side;
  const auto fetch = [&](int stage, int key) {
    tiles.fetch_keys(stage, warp, sight, key);
    tiles.fetch_kept(stage, warp, sight, first, key);
  };

  const bool takes_all = V::is_general && p.dscores.exists();  // that needs its zeros too
  const int begin = takes_all ? 0 : sight.first_keys(first, V::tile_rows);

  // The block's own rows pass through the stage that is not yet in use.
  tiles.fetch_queries(1, warp, sight, first);
  fetch(0, begin);
  const Halves log_sums = read_log_sums(sight, query, 0);
  const Halves offsets = V::is_general ? read_log_sums(sight, query, 1) : Halves{};
  wait_for_fetches();
  const typename Rows::Operand queries = tiles.first[1][warp].operand(), douts = tiles.second[1][warp].operand();
  const Halves out_dots = row_dots(douts, tiles.own[warp]);

  typename Rows::Sums dquery{};
  const auto end_for = [&](int from, int count) { return takes_all ? sight.keys : sight.key_end(from, count); };
  const int key_end = end_for(query, side);
  stream_tiles<V>(begin, end_for(first, V::tile_rows), fetch, [&](int stage, int start) {
#pragma unroll 1
    for (int i = 0; i < V::warps && start + i * side < key_end; ++i) {
      const Rows& keys = tiles.first[stage][i];
      Slopes<V, false> square;
      const bool matters = square.find(
          sight, {query, start + i * side, stage, warp, i}, scaled(keys.dots(queries), scale),
          [&](int e) { return make_float2(log_sums[half_of(e)], out_dots[half_of(e)]); },
          [&](int e) { return offsets[half_of(e)]; }, [&] { return tiles.second[stage][i].dots(douts); });
      if (matters) keys.add_weighted(dquery, square.slopes);
    }
  });
  tiles.own[warp].write(sight.query_rows<typename V::Element>(p.dquery, p.head_size), query, dquery, {{scale, scale}});
}

/// Here the squares are transposed, with a row for each key, so that they are left operands as they come.
template <class V>
__device__ __forceinline__ void sum_for_keys(const Sight& sight, int first, float scale) {
  using T = typename V::Element;
  using Rows = typename V::Rows;
  const Problem& p = sight.p;
  auto& tiles = Tiles<V>::get();
  const int warp = find_warp(), key = first + warp * side;
  Halves log_sums, offsets;
  const auto fetch = [&](int stage, int start) {
    tiles.fetch_queries(stage, warp, sight, start);
    tiles.fetch_kept(stage, warp, sight, start, first);
    log_sums = read_log_sums(sight, start + warp * side, 0);
    if constexpr (V::is_general) offsets = read_log_sums(sight, start + warp * side, 1);
  };
  // Every warp needs these numbers of each query. The one that fetched it posts them, ahead of the barrier.
  const auto post = [&](int stage) {
    wait_for_fetches();
    const Halves out_dots = row_dots(tiles.second[stage][warp].operand(), tiles.own[warp]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane() % 4 != 0) continue;
      const int row = warp * side + row_in_half(half);
      tiles.of_query[stage][row] = {log_sums[half], out_dots[half]};
      if constexpr (V::is_general) tiles.offsets[stage][row] = offsets[half];
    }
  };

  const int begin = sight.first_queries(first, V::tile_rows),
            end = min(sight.queries - sight.before, first + V::tile_rows) + sight.before;
  tiles.fetch_keys(1, warp, sight, first);
  fetch(0, begin);
  post(0);
  const typename Rows::Operand keys = tiles.first[1][warp].operand(), values = tiles.second[1][warp].operand();

  typename Rows::Sums dkey{}, dvalue{};
  stream_tiles<V>(begin, end, fetch, [&](int stage, int start) {
#pragma unroll 1
    for (int i = 0; i < V::warps; ++i) {
      const int query = start + i * side;
      if (key >= sight.key_end(query, side)) continue;
      const Rows &queries = tiles.first[stage][i], &douts = tiles.second[stage][i];
      const auto posted = [&](const auto* numbers, int e) {
        return cuda::load<2>(&numbers[i * side + column_of(e - e % 2)])[e % 2];
      };
      Slopes<V, true> square;
      const bool matters = square.find(
          sight, {query, key, stage, i, warp}, scaled(queries.dots(keys), scale),
          [&](int e) { return posted(tiles.of_query[stage], e); },
          [&](int e) { return posted(tiles.offsets[stage], e); }, [&] { return douts.dots(values); });
      if (!matters) continue;
      douts.add_weighted(dvalue, square.weights);
      queries.add_weighted(dkey, square.slopes);
    }
    if (start + V::tile_rows < end) post(stage ^ 1);
  });
  const auto kept_scale = static_cast<float>(p.kept_scale);
  tiles.own[warp].write(sight.key_rows<T>(p.dkey, p.head_size, sight.head), key, dkey, {{scale, scale}});
  tiles.own[warp].write(sight.key_rows<T>(p.dvalue, p.value_size, sight.head), key, dvalue, {{kept_scale, kept_scale}});
}

/// As many blocks as leave each thread registers for its rows and sums: 128, 168 or 255.
constexpr int backward_blocks(int row_bytes, int warps) {
  if (row_bytes <= 64) return 4;
  return row_bytes <= 128 && warps == 4 ? 3 : 2;
}

template <class V>
__global__ void __launch_bounds__(V::threads, backward_blocks(V::row_bytes, V::warps))
    attend_backward(const __grid_constant__ Problem p, float scale, unsigned blocks_of_head) {
  if constexpr (is_compiled) {
    const Sight sight(p, p.head(blockIdx.x / blocks_of_head));
    const auto block = static_cast<int>(blockIdx.x % blocks_of_head);
    cuda::wait_for_earlier_kernels();
    // Early keys and late queries have the most to do, so they start first.
    if (block < ceil_div(sight.keys, V::tile_rows)) {
      sum_for_keys<V>(sight, block * V::tile_rows, scale);
    } else {
      sum_for_queries<V>(sight, (static_cast<int>(blocks_of_head) - 1 - block) * V::tile_rows, scale);
    }
  }
}

void run(const Call& call) {
  const Problem p = problem_of(call);
  with_variant(p, [&]<class V>(V) {
    launch_on_tiles<V>(call, attend_backward<V>, p, ceil_div(p.keys, V::tile_rows) + ceil_div(p.queries, V::tile_rows));
  });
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
