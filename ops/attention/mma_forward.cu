// Attention on the matrix units, after FlashAttention-2 (Dao, 2023). A block owns 64 queries, and keys and values
// stream past. Each row keeps its largest score so far, and fades its sums whenever that rises.
#include "attention/tiles.cuh"

namespace kiln::attention {
namespace {

constexpr int row_lanes = 4;

/// A warp's 16 queries, and what they have gathered.
template <class T, int Size>
struct Gatherer {
  using Rows = Strip<T, Size>;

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

  /// Takes in a tile from `key` on. Unless all of it is seen, the squares past the last key in sight are skipped.
  template <bool SeesAll>
  __device__ __forceinline__ void gather(const Rows* keys, const Rows* values, const Sight& sight, int query, int key,
                                         float scale) {
    const int in_sight = SeesAll ? tile_rows : sight.key_end(query, side) - key;
    Square scores[warps];
#pragma unroll
    for (int i = 0; i < warps; ++i) {
      if (i * side < in_sight) {
        scores[i] = scaled(keys[i].dots(queries), scale);
        if constexpr (!SeesAll) sight.hide<false>(scores[i], query, key + i * side);
      } else {
#pragma unroll
        for (float& score : scores[i].values) score = -math::infinity<float>();
      }
    }
    weigh(scores);
#pragma unroll
    for (int i = 0; i < warps; ++i) {
      if (i * side < in_sight) values[i].add_weighted(sums, scores[i]);
    }
  }
};

template <class T, int Size>
__global__ void __launch_bounds__(block_threads, Size <= 64 ? 4 : 2)
    attend(const Problem p, float scale, unsigned blocks_of_head) {
  if constexpr (is_compiled) {
    auto& tiles = Tiles<T, Size>::get();
    const int warp = find_warp();
    Strip<T, Size>& own = tiles.own[warp];
    const Head head = p.head(blockIdx.x / blocks_of_head);
    const Sight sight(p, head);
    // Later queries see more keys, so they start first.
    const auto first = static_cast<int>(blocks_of_head - 1 - blockIdx.x % blocks_of_head) * tile_rows;
    const int query = first + warp * side;
    const auto fetch = [&](int stage, int key) {
      tiles.fetch(stage, warp, p.key.of<const T>(head), p.value.of<const T>(head), key, sight.keys);
    };

    cuda::wait_for_earlier_kernels();
    own.fetch(p.query.of<const T>(head), query, sight.queries);
    fetch(0, 0);
    wait_for_fetches();
    Gatherer<T, Size> rows{own.operand()};
    stream_tiles(0, sight.key_end(first, tile_rows), fetch, [&](int stage, int key) {
      if (sight.sees_all(query, key, tile_rows)) {
        rows.template gather<true>(tiles.first[stage], tiles.second[stage], sight, query, key, scale);
      } else {
        rows.template gather<false>(tiles.first[stage], tiles.second[stage], sight, query, key, scale);
      }
    });

    Halves factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowEnd end(rows.top[half], cuda::warp_reduce(rows.total[half], cuda::Plus{}, row_lanes));
      const int row = query + row_in_half(half);
      if (row < sight.queries && lane() % row_lanes == 0) p.log_sum.of<float>(head)(row, 0) = end.log_sum;
      factors[half] = end.factor;
    }
    own.write(p.out.of<T>(head), query, sight.queries, rows.sums, factors);
  }
}

void run(const Call& call) {
  const Problem p = problem_of(call);
  launch_on_tiles(call, p, ceil_div(p.queries, tile_rows), [&]<class T, int Size>() { return attend<T, Size>; });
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
  return device.is_cuda() && detail::compiled_for(attend<BFloat16, 64>, device) >= 80;
}

}  // namespace kiln::attention
