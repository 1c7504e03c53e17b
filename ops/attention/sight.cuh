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

/// One head of a problem.
struct Sight {
  const Problem& p;
  Head head, key_head;
  int queries, keys, before, after;

  __device__ __forceinline__ Sight(const Problem& problem, Head at)
      : p(problem),
        head(at),
        key_head(problem.key_head(at)),
        queries(static_cast<int>(problem.queries)),
        keys(static_cast<int>(problem.keys)),
        before(static_cast<int>(problem.before)),
        after(static_cast<int>(problem.after)) {}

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
    return min(keys, min(query + count, queries) + after);
  }

  /// The first of the tiles of so many rows that holds a key which this query sees, or a query which sees this key.
  __device__ __forceinline__ int first_keys(int query, int rows) const { return max(query - before, 0) / rows * rows; }
  __device__ __forceinline__ int first_queries(int key, int rows) const { return max(key - after, 0) / rows * rows; }

  /// Whether 16 queries from `query` on all see `count` keys from `key` on, but for the mask.
  __device__ __forceinline__ bool sees_all(int query, int key, int count) const {
    return query + side <= queries && key + count <= key_end(query, 1) && key >= query + side - 1 - before;
  }

  /// Sets scores to minus infinity past the last query or key, and out of each query's reach.
  template <bool Transposed>
  __device__ __forceinline__ void hide(Square& scores, int query, int key) const {
    if (sees_all(query, key, side)) return;
    for_each_pair<Transposed>(query, key, [&](int e, int i, int j) {
      if (j >= key_end(i, 1) || j < i - before) scores[e] = -math::infinity<float>();
    });
  }

  /// Applies the mask and the bias. Gives a bit for each score that the mask replaced.
  template <class T, bool Transposed>
  __device__ __forceinline__ unsigned adjust(Square& scores, int query, int key) const {
    unsigned filled = 0;
    if (p.mask.exists()) {
      const auto fill = static_cast<float>(p.fill);
      read<bool, Transposed>(p.mask, query, key, [&](int e, bool is_seen) {
        scores[e] = is_seen ? scores[e] : fill;
        filled |= is_seen ? 0U : 1U << e;
      });
    }
    const auto add = [&](int e, auto bias) { scores[e] += convert<float>(bias); };
    if (p.bias.exists() && (std::is_same_v<T, float> || p.bias.dtype == DType::f32)) {
      read<float, Transposed>(p.bias, query, key, add);
    } else if (p.bias.exists()) {
      read<T, Transposed>(p.bias, query, key, add);
    }
    return filled;
  }

 private:
  /// Calls `use(e, element)` for a square of the mask or the bias, whose last row and column stand in for any beyond.
  template <class Element, bool Transposed, class Use>
  __device__ __forceinline__ void read(const Heads& x, int query, int key, const Use& use) const {
    const Element* const data = x.of<const Element>(head).data;
    const auto down = static_cast<unsigned>(x.strides[2]), across = static_cast<unsigned>(x.strides[3]);
    for_each_pair<Transposed>(
        query, key, [&](int e, int i, int j) { use(e, data[min(i, queries - 1) * down + min(j, keys - 1) * across]); });
  }
};

}  // namespace kiln::attention
