// What lesson 13's kernels need to know of a call.
#pragma once

#include "harness/steps.h"
#include "kiln/detail/attention.h"

namespace lesson {

/// How many numbers a query, a key and a value have.
constexpr int head_size = 32;

using Slot = kiln::detail::AttentionSlot;

/// The inputs that both directions have, as [heads, queries or keys, head_size]. The batch counts among the heads.
struct Heads {
  const float *query, *key, *value;
  int count, queries, keys;
  float scale;
  bool is_causal;

  __device__ bool sees(int i, int j) const { return !is_causal || j <= i; }
};

inline Heads heads_of(const Call& call) {
  const kiln::Tensor& query = call.input(Slot::query);
  const auto& attrs = call.attrs<kiln::detail::AttentionAttrs>();
  return {in<float>(call, Slot::query),    in<float>(call, Slot::key),
          in<float>(call, Slot::value),    static_cast<int>(query.size(0) * query.size(1)),
          static_cast<int>(query.size(2)), static_cast<int>(call.input(Slot::key).size(2)),
          static_cast<float>(attrs.scale), attrs.is_causal};
}

/// Whether the call has heads of `head_size`, as many for the keys as for the queries, and no mask, window, bias or
/// dropout; and whether a grid holds the heads, and an `int` each offset.
inline bool is_plain_attention(const Call& call) {
  const kiln::Tensor &query = call.input(Slot::query), &value = call.input(Slot::value);
  const auto& attrs = call.attrs<kiln::detail::AttentionAttrs>();
  if (call.has_input(Slot::mask) || call.has_input(Slot::bias) || call.has_input(Slot::kept)) return false;
  const int64_t heads = query.size(0) * query.size(1), scores = heads * query.size(2) * value.size(2);
  return query.size(3) == head_size && value.size(3) == head_size && value.size(1) == query.size(1) && scores > 0 &&
         heads <= 65535 && std::max({scores, query.numel(), value.numel()}) <= 1 << 30 && !attrs.gives_dscores &&
         attrs.window == 0;
}

/// The op keeps log(sum(exp(scores))) of each query as two numbers that add up to it. Only masks need the second.
__device__ inline void save_log_sum(float* log_sums, int query, float log_sum) {
  log_sums[2 * query] = log_sum;
  log_sums[2 * query + 1] = 0;
}

}  // namespace lesson
