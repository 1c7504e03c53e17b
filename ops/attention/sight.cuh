#pragma once

#include "attention/strip.cuh"

// Which keys a query sees, and what else happens to a square of dot products before it is one of scores.
namespace kiln::attention {

/// A score that is this far below its row's largest has a weight of exactly 0 in f32.
inline constexpr float negligible_score = -90;

/// Calls `body(e, query, key)` for a lane's elements of the square that starts at this query and key. Its rows are
/// queries, or keys if it is `Transposed`.
template <bool Transposed, class Body>
__device__ __forceinline__ void for_each_pair(int query, int key, const Body& body) {
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const int row = row_in_half(half_of(e)), column = column_of(e);
    body(e, query + (Transposed ? column : row), key + (Transposed ? row : column));
  }
}

/// Rounds each score by itself. Fused with the later subtraction, a huge one would not cancel against its maximum.
__device__ __forceinline__ Square scaled(Square dots, float scale) {
#pragma unroll
  for (int e = 0; e < 8; ++e) dots[e] = __fmul_rn(dots[e], scale);
  return dots;
}

/// A problem's numbers in f32.
struct Factors {
  float scale, kept_scale, fill;
};

/// One head of a problem.
struct Sight {
  const Problem& p;
  Head head, key_head;
  int queries, keys;

  __device__ __forceinline__ Sight(const Problem& problem, Head at)
      : p(problem),
        head(at),
        key_head(problem.key_head(at)),
        queries(static_cast<int>(problem.queries)),
        keys(static_cast<int>(problem.keys)) {}

  /// Of query, out or a gradient of one.
  template <class T>
  __device__ __forceinline__ HeadRows<T> query_rows(const Heads& x, int64_t size) const {
    return {x.of<T>(head).data, x.strides[2], queries, static_cast<int>(size)};
  }
  /// Of key or value; of a gradient of one, with `head` for `at`.
  template <class T>
  __device__ __forceinline__ HeadRows<T> key_rows(const Heads& x, int64_t size, Head at) const {
    return {x.of<T>(at).data, x.strides[2], keys, static_cast<int>(size)};
  }

  /// The `count` queries from `query` on see no key from this one on.
  __device__ __forceinline__ int key_end(int query, int count) const {
    if (query >= queries) return 0;
    return p.is_causal ? min(keys, min(query + count, queries)) : keys;
  }

  /// Whether 16 queries from `query` on all see `count` keys from `key` on, but for the mask.
  __device__ __forceinline__ bool sees_all(int query, int key, int count) const {
    return query + side <= queries && key + count <= key_end(query, 1);
  }

  /// Whether large negative numbers may stand for hidden keys, so that it pays to look for squares with no weight.
  __device__ __forceinline__ bool may_have_negligible_scores() const {
    return p.bias.exists() || (p.mask.exists() && !p.may_skip_masked);
  }

  /// Sets scores to minus infinity past the last query or key, and past the diagonal of a causal problem.
  template <bool Transposed>
  __device__ __forceinline__ void hide(Square& scores, int query, int key) const {
    if (sees_all(query, key, side)) return;
    for_each_pair<Transposed>(query, key, [&](int e, int i, int j) {
      if (j >= key_end(i, 1)) scores[e] = -math::infinity<float>();
    });
  }

  /// The mask of one query for the 16 keys from `key` on, as bits. Those past the last key mean nothing.
  __device__ __forceinline__ unsigned mask_bits(int query, int key) const {
    if (query >= queries || key >= keys) return 0;
    const bool* const from = &p.mask.of<const bool>(head)(query, key);
    const auto across = static_cast<unsigned>(p.mask.strides[3]);
    unsigned bits = 0;
    if (across == 1 && key + side <= keys && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
      const auto words = cuda::load<4>(reinterpret_cast<const uint32_t*>(from));
#pragma unroll
      for (int i = 0; i < 4; ++i) bits |= words[i] * 0x01020408U >> 24 << 4 * i;  // byte n lands on bit 24 + n
    } else {
#pragma unroll 8
      for (int i = 0; i < side; ++i) bits |= unsigned{from[min(i, keys - 1 - key) * across]} << i;
    }
    return bits;
  }

  template <class T, bool Transposed>
  __device__ __forceinline__ void add_bias(Square& scores, int query, int key) const {
    if (!p.bias.exists()) return;
    if (std::is_same_v<T, float> || p.bias.dtype == DType::f32)
      return add_bias_of<float, Transposed>(scores, query, key);
    add_bias_of<T, Transposed>(scores, query, key);
  }

 private:
  template <class T, bool Transposed>
  __device__ __forceinline__ void add_bias_of(Square& scores, int query, int key) const {
    const T* const data = p.bias.of<const T>(head).data;
    const auto down = static_cast<unsigned>(p.bias.strides[2]), across = static_cast<unsigned>(p.bias.strides[3]);
    const bool has_pairs = across == 1 && down % 2 == 0 && reinterpret_cast<uintptr_t>(data) % (2 * sizeof(T)) == 0;
    if (!has_pairs || query + side > queries || key + side > keys) {
      // The last row and column stand in for any beyond.
      for_each_pair<Transposed>(query, key, [&](int e, int i, int j) {
        scores[e] += convert<float>(data[min(i, queries - 1) * down + min(j, keys - 1) * across]);
      });
      return;
    }
    // A lane's elements lie at constant distances from its first in each row, and unless `Transposed` in pairs.
    const T* const first = data + key + (Transposed ? row_in_half(0) : column_of(0));
    for_each_pair<Transposed>(query, 0, [&](int e, int i, int /*j*/) {
      const T* const row = first + i * down;
      scores[e] += convert<float>(Transposed ? row[half_of(e) * 8] : cuda::load<2>(row + e / 4 * 8)[e % 2]);
    });
  }
};

}  // namespace kiln::attention
