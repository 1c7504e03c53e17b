// Attention on the matrix units, after FlashAttention-2 (Dao, 2023). A block owns 64 queries, and keys and values
// stream past. Each row keeps its largest score so far, and fades its sums whenever that rises.
#include <cfloat>

#include "attention/tiles.cuh"

namespace kiln::attention {
namespace {

constexpr int row_lanes = 4;

/// A warp's 16 queries, and what they have gathered.
template <class V>
struct Gatherer {
  using Rows = typename V::Rows;
  static constexpr int warps = V::warps;

  typename Rows::Operand queries;
  typename Rows::Sums sums = {};
  Halves top = {{-math::infinity<float>(), -math::infinity<float>()}};
  Halves total = {};  // of this lane's columns

  /// Turns a tile's scores into weights, on the same scale as the sums.
  __device__ __forceinline__ void weigh(Square (&scores)[warps]) {
    Halves highest = top, shift, fade;
#pragma unroll
    for (const Square& square : scores) {
#pragma unroll
      for (int e = 0; e < 8; ++e) highest[half_of(e)] = fmaxf(highest[half_of(e)], square[e]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      highest[half] = cuda::warp_reduce(highest[half], rows::Larger{}, row_lanes);
      shift[half] = shift_for(highest[half]);
      fade[half] = probability(top[half] - shift[half]);
      total[half] *= fade[half];
    }
    top = highest;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
#pragma unroll
      for (Square& square : sums.values) square[e] *= fade[half_of(e)];
#pragma unroll
      for (Square& square : scores) {
        square[e] = probability(square[e] - shift[half_of(e)]);
        total[half_of(e)] += square[e];
      }
    }
  }

  /// Whether all the warp's scores would have weights of 0, as they do in the hidden part of a causal mask.
  __device__ __forceinline__ bool are_negligible(const Square (&scores)[warps]) const {
    bool are_all = true;
#pragma unroll
    for (const Square& square : scores) {
#pragma unroll
      for (int e = 0; e < 8; ++e) are_all &= square[e] - fmaxf(top[half_of(e)], -FLT_MAX) < negligible_score;
    }
    return __all_sync(0xFFFFFFFFU, are_all) != 0;
  }

  /// Takes in a tile from `key` on. Unless all of it is seen, the squares past the last key in sight are skipped.
  template <bool SeesAll>
  __device__ __forceinline__ void gather(int stage, int warp, const Sight& sight, int query, int key, float scale) {
    const auto& tiles = Tiles<V>::get();
    const int in_sight = SeesAll ? V::tile_rows : sight.key_end(query, side) - key;
    if (in_sight <= 0) return;
    Square scores[warps];
#pragma unroll
    for (int i = 0; i < warps; ++i) {
      if (i * side < in_sight) {
        scores[i] = scaled(tiles.first[stage][i].dots(queries), scale);
        if constexpr (V::is_general) sight.adjust<typename V::Element, false>(scores[i], query, key + i * side);
        if constexpr (!SeesAll) sight.hide<false>(scores[i], query, key + i * side);
      } else {
#pragma unroll
        for (float& score : scores[i].values) score = -math::infinity<float>();
      }
    }
    if (V::is_general && sight.p.has_mask_or_bias() && are_negligible(scores)) return;
    weigh(scores);
#pragma unroll
    for (int i = 0; i < warps; ++i) {
      if (i * side >= in_sight) continue;
      if (V::is_general && sight.p.kept.exists())
        tiles.template drop<false>(scores[i], {query, key + i * side, stage, warp, i});
      tiles.second[stage][i].add_weighted(sums, scores[i]);
    }
  }
};

/// As many blocks as the largest multiprocessors have shared memory for.
template <class V>
constexpr int forward_blocks = std::min<int>(4, 227 * 1024 / sizeof(Tiles<V>));

template <class V>
__global__ void __launch_bounds__(V::threads, forward_blocks<V>)
    attend(const __grid_constant__ Problem p, float scale, unsigned blocks_of_head) {
  if constexpr (is_compiled) {
    using T = typename V::Element;
    auto& tiles = Tiles<V>::get();
    const int warp = find_warp();
    typename V::Rows& own = tiles.own[warp];
    const Sight sight(p, p.head(blockIdx.x / blocks_of_head));
    // Later queries see more keys, so they start first.
    const auto first = static_cast<int>(blocks_of_head - 1 - blockIdx.x % blocks_of_head) * V::tile_rows;
    const int query = first + warp * side;
    const auto fetch = [&](int stage, int key) {
      tiles.fetch_keys(stage, warp, sight, key);
      tiles.fetch_kept(stage, warp, sight, first, key);
    };

    cuda::wait_for_earlier_kernels();
    own.fetch(sight.query_rows<T>(p.query, p.head_size), query);
    const int begin = sight.first_keys(first, V::tile_rows);
    fetch(0, begin);
    wait_for_fetches();
    Gatherer<V> rows{own.operand()};
    stream_tiles<V>(begin, sight.key_end(first, V::tile_rows), fetch, [&](int stage, int key) {
      if constexpr (!V::is_general) {
        if (sight.sees_all(query, key, V::tile_rows))
          return rows.template gather<true>(stage, warp, sight, query, key, scale);
      }
      rows.template gather<false>(stage, warp, sight, query, key, scale);
    });

    Halves factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowEnd end(p, rows.top[half], cuda::warp_reduce(rows.total[half], cuda::Plus{}, row_lanes));
      const int row = query + row_in_half(half);
      if (row < sight.queries && lane() % row_lanes == 0) end.write(p.log_sum.of<float>(sight.head), row);
      factors[half] = end.factor;
    }
    own.write(sight.query_rows<T>(p.out, p.value_size), query, rows.sums, factors);
  }
}

void run(const Call& call) {
  const Problem p = problem_of(call);
  with_variant(p, [&]<class V>(V) { launch_on_tiles<V>(call, attend<V>, p, ceil_div(p.queries, V::tile_rows)); });
}

const Kernel& kernel = add_kernel("attention", {.name = "mma",
                                                .device = DeviceType::cuda,
                                                .priority = 1,
                                                .strided = true,
                                                .accepts = matrix_units_accept,
                                                .run = run,
                                                .may_overlap = true});

}  // namespace

bool has_matrix_units(Device device) {
  return device.is_cuda() && detail::compiled_for(attend<Variant<BFloat16, 64, false>>, device) >= 80;
}

}  // namespace kiln::attention
