#pragma once

#include "kiln/ops/loss.h"

namespace kiln {

/// Options of `cross_entropy`.
struct CrossEntropyOptions {
  Tensor weight = {};           ///< Optional class weights [C]. They have no gradient.
  int64_t ignore_index = -100;  ///< Targets of this value count for nothing.
  Reduction reduction = Reduction::mean;
  double label_smoothing = 0.0;  ///< The share of each target, from 0 to 1, that is spread evenly over all classes.
};

/// `nll_loss` of the `log_softmax` of logits [C], [N, C] or [N, C, d1, ...], by the rules of `nll_loss`.
/// It stores no log-probabilities: the backward pass needs only the logits and a few numbers for each target.
/// A floating target has the logits' shape, and holds each class's probability; the mean then divides by the number of
/// rows, whatever the weights. Python takes the options from `ignore_index` on by keyword only.
Tensor cross_entropy(const Tensor& input, const Tensor& target, const CrossEntropyOptions& options = {});

}  // namespace kiln
