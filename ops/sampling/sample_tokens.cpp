#include <algorithm>
#include <cfloat>

#include "kiln/kernel.h"
#include "kiln/sampling.h"

namespace kiln {

Tensor sample_tokens(const Tensor& logits, const SamplingOptions& options) {
  const auto& [temperature, top_k, top_p] = options;
  require_in("sample_tokens", is_floating(logits.dtype()) && logits.rank() == 2 && logits.size(1) > 0,
             "needs floating logits [n, vocabulary] but got ", logits.dtype(), ' ', logits.shape());
  require_in("sample_tokens", temperature >= 0 && temperature <= FLT_MAX, "temperature is ", temperature,
             " but must be 0 or more, and finite in f32");
  require_in("sample_tokens", top_k >= 0, "top_k is ", top_k, " but must be 0, for all tokens, or more");
  require_in("sample_tokens", top_p >= 0 && top_p <= 1, "top_p is ", top_p, " but must lie in [0, 1]");
  if (temperature == 0) return argmax(logits.detach(), 1);

  const int64_t vocabulary = logits.size(1), kept = top_k == 0 ? vocabulary : std::min(top_k, vocabulary);
  ValuesAndIndices candidates{logits.detach(), {}};
  if (kept < vocabulary || top_p < 1) candidates = topk(candidates.values, kept);
  const Tensor scores = candidates.values.to(compute_dtype(logits.dtype()));
  // With the largest at 0, no temperature makes it overflow.
  const Tensor lowered = scores - amax(scores, 1, {.keepdim = true});
  Tensor probabilities = softmax(lowered / std::max<double>(temperature, FLT_MIN), 1);
  if (top_p < 1) {
    const Tensor of_likelier = cumsum(probabilities, 1) - probabilities;
    probabilities = where(of_likelier >= std::max<double>(top_p, FLT_MIN), 0, probabilities);
  }
  const Tensor drawn = multinomial(probabilities, 1);
  return (candidates.indices.defined() ? gather(candidates.indices, 1, drawn) : drawn).squeeze(1);
}

}  // namespace kiln
