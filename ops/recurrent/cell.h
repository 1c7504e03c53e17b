#pragma once

#include "kiln/kernel/math.h"

// The arithmetic of a cell, which is one unit of one row at one step. `V` is a number in the kernels, and a tensor in
// the gradient that differentiates again.
//
// A cell starts from four sums. An LSTM's are those of its gates: input, forget, candidate and output. A GRU's are
// those of its reset and update gates, and then the input's and the state's parts of its candidate, which must stay
// apart.
namespace kiln::recurrent {

inline constexpr int sum_count = 4;

/// The sum that takes the product of this gate's weights and the state.
KILN_HOST_DEVICE constexpr int sum_of_product(bool is_lstm, int gate) { return !is_lstm && gate == 2 ? 3 : gate; }

/// A state, or its gradient. A GRU leaves c alone.
template <class V>
struct State {
  V h = {}, c = {};
};

template <class V>
KILN_HOST_DEVICE State<V> next_state(bool is_lstm, const V (&sums)[sum_count], const State<V>& before) {
  using math::sigmoid, math::tanh;
  if (is_lstm) {
    const V c = sigmoid(sums[1]) * before.c + sigmoid(sums[0]) * tanh(sums[2]);
    return {sigmoid(sums[3]) * tanh(c), c};
  }
  const V candidate = tanh(sums[2] + sigmoid(sums[0]) * sums[3]);
  return {candidate + sigmoid(sums[1]) * (before.h - candidate), before.c};
}

/// The derivatives of a cell's memory, an LSTM's c or a GRU's h. They need no gradient, so they can be found ahead.
template <class V>
struct Slopes {
  V by_sum[sum_count];  // but an LSTM's last is that of its h
  V by_memory;
  V h_by_memory = {};  // of an LSTM
};

template <class V>
KILN_HOST_DEVICE Slopes<V> slopes_of(bool is_lstm, const V (&sums)[sum_count], const V& memory) {
  using math::sigmoid, math::tanh;
  const V first = sigmoid(sums[0]), kept = sigmoid(sums[1]);
  const V first_slope = first * (1 - first), kept_slope = kept * (1 - kept);
  if (is_lstm) {
    const V candidate = tanh(sums[2]), shown = sigmoid(sums[3]), squashed = tanh(kept * memory + first * candidate);
    return {{candidate * first_slope, memory * kept_slope, first * (1 - candidate * candidate),
             squashed * shown * (1 - shown)},
            kept,
            shown * (1 - squashed * squashed)};
  }
  const V candidate = tanh(sums[2] + first * sums[3]), slope = (1 - kept) * (1 - candidate * candidate);
  return {{slope * sums[3] * first_slope, (memory - candidate) * kept_slope, slope, slope * first}, kept};
}

/// From the gradient of the state after a step, finds those of the sums. Returns that of the state before it, less
/// what reaches h through the weights.
template <class V>
KILN_HOST_DEVICE State<V> step_back(bool is_lstm, const Slopes<V>& slopes, const State<V>& after,
                                    V (&dsums)[sum_count]) {
  const V dmemory = is_lstm ? after.c + after.h * slopes.h_by_memory : after.h;
  for (int i = 0; i < sum_count; ++i) dsums[i] = (i == 3 ? after.h : dmemory) * slopes.by_sum[i];
  if (is_lstm) return {{}, dmemory * slopes.by_memory};
  return {dmemory * slopes.by_memory, after.c};
}

}  // namespace kiln::recurrent
