#pragma once

#include "kiln/detail/kernel_tools.h"

#include "kiln/sampling.h"

/// The ops behind TokenCountPool. Each request's rows, [1, vocabulary + 1], are inputs of their own: no memory passes
/// from one request to another while a caller holds it.
///
///   record_tokens(tokens [n, length], row 0, ..., row n - 1) counts each token in i32 rows, or marks it in bool rows
///   apply_penalties(logits [n, vocabulary], counts 0, prompt mask 0, counts 1, ...) -> the penalised logits
namespace kiln::sampling {

const Op& record_tokens_op();
const Op& apply_penalties_op();

/// The rows of the request that one row of logits belongs to.
struct History {
  const int32_t* counts;
  const bool* in_prompt;

  static History of(const Call& call, int64_t row) {
    return {call.in<int32_t>(1 + 2 * row), call.in<bool>(2 + 2 * row)};
  }
};

/// Penalties in the compute type.
template <class C>
struct Penalise {
  C repetition, frequency, presence;

  explicit Penalise(const Penalties& penalties)
      : repetition(static_cast<C>(penalties.repetition)),
        frequency(static_cast<C>(penalties.frequency)),
        presence(static_cast<C>(penalties.presence)) {}

  KILN_HOST_DEVICE C operator()(C logit, int32_t count, bool in_prompt) const {
    if (count <= 0 && !in_prompt) return logit;
    const C damped = logit > 0 ? logit / repetition : logit * repetition;
    return count > 0 ? damped - frequency * static_cast<C>(count) - presence : damped;
  }
};

/// Whether only the logits have gaps, as they do when cut from the last position of a sequence.
bool has_contiguous_histories(const Call& call);

}  // namespace kiln::sampling
