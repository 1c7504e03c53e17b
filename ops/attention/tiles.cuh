#pragma once

#include "attention/dropout_bits.h"
#include "attention/sight.cuh"
#include "kiln/detail/early_launch.cuh"

// What the matrix-unit kernels share. A block of four warps owns a tile of 64 queries or keys, and each warp keeps its
// 16 of them in registers. The other side streams through shared memory a tile at a time, and meets them in squares
// of 16 x 16 scores.
namespace kiln::attention {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool is_compiled = false;
#else
inline constexpr bool is_compiled = true;
#endif

/// Four warps with rows of more than 256 bytes would need more shared memory than the 99 KiB that every GPU gives.
template <class T, int Size>
inline constexpr int usual_warps = Size * sizeof(T) <= 256 ? 4 : 2;

/// What a kernel is compiled for: heads of up to `Size` elements. Only a general one takes a mask, a bias or dropout.
template <class T, int Size, bool IsGeneral, int Warps = usual_warps<T, Size>>
struct Variant {
  using Element = T;
  using Rows = Strip<T, Size>;
  static constexpr bool is_general = IsGeneral;
  static constexpr int row_bytes = Size * sizeof(T);
  static constexpr int warps = Warps;
  static constexpr int tile_rows = warps * side, threads = warps * cuda::warp_size;
};

/// Where a square lies: its first query and key, and its strips in the tiles of a stage.
struct Place {
  int query, key, stage, query_strip, key_strip;
};

/// A block's shared memory. Two tensors stream through it, in two stages each. A warp fills only its own strip of any
/// tile, so it may read that one before the block's barrier.
template <class V>
struct Tiles {
  using T = typename V::Element;

  /// The words of dropout's bits that a tile of keys reaches into. With an odd number of warps, it may start within
  /// one.
  static constexpr int kept_words = ceil_div(V::warps, 2);

  typename V::Rows first[2][V::warps], second[2][V::warps];
  typename V::Rows own[V::warps];    // never read by another warp
  float2 of_query[2][V::tile_rows];  // log_sum, and dout . out
  float offsets[2][V::tile_rows];    // of log_sum
  // For each query of a tile, a bit for each key of a tile: of dropout, and of the mask.
  uint16_t kept[2][V::tile_rows][2 * kept_words], seen[2][V::tile_rows][V::warps];

  __device__ __forceinline__ static Tiles& get() {
    extern __shared__ uint4 shared_words[];
    return *reinterpret_cast<Tiles*>(shared_words);
  }

  /// Starts to copy a warp's share of a tile of key and value.
  __device__ __forceinline__ void fetch_keys(int stage, int warp, const Sight& sight, int start) {
    const Problem& p = sight.p;
    first[stage][warp].fetch(sight.key_rows<T>(p.key, p.head_size, sight.key_head), start + warp * side);
    second[stage][warp].fetch(sight.key_rows<T>(p.value, p.value_size, sight.key_head), start + warp * side);
  }

  /// The same for query and dout, and for out, which goes to the warp's own strip.
  __device__ __forceinline__ void fetch_queries(int stage, int warp, const Sight& sight, int start) {
    const Problem& p = sight.p;
    first[stage][warp].fetch(sight.query_rows<T>(p.query, p.head_size), start + warp * side);
    second[stage][warp].fetch(sight.query_rows<T>(p.dout, p.value_size), start + warp * side);
    own[warp].fetch(sight.query_rows<T>(p.out, p.value_size), start + warp * side);
  }

  /// The same for the bits of dropout and of the mask, for the tiles that start at this query and key.
  __device__ __forceinline__ void fetch_bits(int stage, int warp, const Sight& sight, int query, int key) {
    if (V::is_general && sight.p.kept.exists()) {
#pragma unroll
      for (int done = 0; done < side * kept_words; done += cuda::warp_size) {
        const int n = done + lane(), row = warp * side + n / kept_words, word = key / word_bits + n % kept_words;
        if (n >= side * kept_words) continue;
        detail::copy_async<1>(reinterpret_cast<float*>(&kept[stage][row][n % kept_words * 2]),
                              &sight.p.kept.of<const float>(sight.head)(query + row, word),
                              query + row < sight.queries && word * word_bits < sight.keys);
      }
    }
    if (V::is_general && sight.p.mask.exists()) {
#pragma unroll 1
      for (int n = lane(); n < side * V::warps; n += cuda::warp_size) {
        const int row = warp * side + n / V::warps, strip = n % V::warps;
        seen[stage][row][strip] = static_cast<uint16_t>(sight.mask_bits(query + row, key + strip * side));
      }
    }
  }

  /// Clears what dropout drops.
  template <bool Transposed>
  __device__ __forceinline__ void drop(Square& square, const Sight& sight, const Place& at) const {
    if (!V::is_general || !sight.p.kept.exists()) return;
    const int skipped = V::warps % 2 == 0 ? 0 : (at.key / side - at.key_strip) % 2;
    set_where_clear<Transposed>(square, 0, kept[at.stage], at.query_strip, at.key_strip + skipped);
  }

  /// Sets what the mask hides to `value`.
  template <bool Transposed>
  __device__ __forceinline__ void fill(Square& square, float value, const Sight& sight, const Place& at) const {
    if (V::is_general && sight.p.mask.exists())
      set_where_clear<Transposed>(square, value, seen[at.stage], at.query_strip, at.key_strip);
  }

  /// Whether the mask hides the whole square, so that it can be left out.
  __device__ __forceinline__ bool is_hidden(const Sight& sight, const Place& at) const {
    return V::is_general && sight.p.may_skip_masked &&
           __all_sync(0xFFFFFFFFU, seen[at.stage][at.query_strip * side + lane() % side][at.key_strip] == 0) != 0;
  }

 private:
  template <bool Transposed, class Bits>
  __device__ __forceinline__ static void set_where_clear(Square& square, float value, const Bits& bits, int query_strip,
                                                         int key_strip) {
    for_each_pair<Transposed>(query_strip * side, 0, [&](int e, int i, int j) {
      if ((bits[i][key_strip] & 1U << j) == 0) square[e] = value;
    });
  }
};

/// Waits for all that this warp has fetched.
__device__ __forceinline__ void wait_for_fetches() {
  detail::end_copy_group();
  detail::wait_for_copy_groups<0>();
}

/// Calls `use(stage, start)` for the tiles from `begin` to `end`, while `fetch(stage, start)` brings the next.
/// The first has already arrived, in stage 0. One barrier tells both that a tile is whole and that the last is free.
template <class V, class Fetch, class Use>
__device__ __forceinline__ void stream_tiles(int begin, int end, const Fetch& fetch, const Use& use) {
  for (int start = begin, stage = 0; start < end; start += V::tile_rows, stage ^= 1) {
    __syncthreads();
    if (start + V::tile_rows < end) fetch(stage ^ 1, start + V::tile_rows);
    use(stage, start);
    wait_for_fetches();
  }
}

/// Calls `body(variant)` with the first of these sizes that holds the problem's heads.
template <class T, bool IsGeneral, int Size, int... Larger, class Body>
void with_size(const Problem& p, const Body& body) {
  if constexpr (sizeof...(Larger) > 0) {
    if (std::max(p.head_size, p.value_size) > Size) return with_size<T, IsGeneral, Larger...>(p, body);
  }
  body(Variant<T, Size, IsGeneral>());
}

/// Whether tiles of 80 rows save a third of the padded scores. A length just past 64, as of 8 x 8 patches and one more
/// token, would otherwise take twice the blocks, and a block with one row takes nearly as long as a full one.
inline bool suits_five_warps(const Problem& p) {
  const auto padded = [&](int64_t tile) { return ceil_div(p.queries, tile) * ceil_div(p.keys, tile) * tile * tile; };
  return padded(5 * side) <= padded(4 * side) / 3 * 2;
}

/// The table of what is compiled. Each entry costs nvcc's time, so only the commonest case has sizes in between.
template <class Body>
void with_variant(const Problem& p, const Body& body) {
  const bool is_general = p.has_mask_or_bias() || p.kept.exists() || p.dscores.exists();
  if (p.query.dtype == DType::f32) return with_size<float, true, 32, 64, 128>(p, body);
  if (p.query.dtype == DType::f16 && is_general) return with_size<Half, true, 32, 64, 128>(p, body);
  if (p.query.dtype == DType::f16) return with_size<Half, false, 32, 64, 128>(p, body);
  const int64_t size = std::max(p.head_size, p.value_size);
  if (size > 32 && size <= 64 && suits_five_warps(p)) return body(Variant<BFloat16, 64, true, 5>());
  if (is_general) return with_size<BFloat16, true, 32, 64, 128>(p, body);
  with_size<BFloat16, false, 32, 48, 64, 96, 128>(p, body);
}

/// Launches `blocks_of_head` neighbouring blocks for each head, which then share its rows in the L2 cache.
template <class V>
void launch_on_tiles(const Call& call, void (*kernel)(Problem, Factors, unsigned), const Problem& p,
                     int64_t blocks_of_head) {
  const auto blocks = static_cast<unsigned>(p.batch * p.heads * blocks_of_head);
  const Factors factors{static_cast<float>(p.scale), static_cast<float>(p.kept_scale), static_cast<float>(p.fill)};
  cuda::launch_early(call, kernel, {blocks, V::threads, sizeof(Tiles<V>)}, p, factors,
                     static_cast<unsigned>(blocks_of_head));
}

}  // namespace kiln::attention
