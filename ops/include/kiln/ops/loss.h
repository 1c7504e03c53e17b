#pragma once

#include "kiln/tensor.h"

namespace kiln {

/// What a loss does with its elements' losses.
enum class Reduction : uint8_t { none, mean, sum };

/// Options of `nll_loss`.
struct NllLossOptions {
  Tensor weight = {};           ///< Optional class weights [C]. They have no gradient.
  int64_t ignore_index = -100;  ///< Targets of this value count for nothing.
  Reduction reduction = Reduction::mean;
};

/// -weight[target] * input[target], for log-probabilities [C], [N, C] or [N, C, d1, ...] and i64 targets of that shape
/// without C. The mean divides by the summed weights of the targets that count, and is 0 where that sum is 0. A target
/// out of range is an error: at once on the CPU, by the next synchronisation on a GPU. Python takes the options from
/// `ignore_index` on by keyword only.
Tensor nll_loss(const Tensor& input, const Tensor& target, const NllLossOptions& options = {});

/// Options of `mse_loss` and `l1_loss`.
struct LossOptions {
  Reduction reduction = Reduction::mean;
};

/// The squared difference. The two shapes must be equal: they do not broadcast.
/// Python takes the options from `reduction` on by keyword only.
Tensor mse_loss(const Tensor& input, const Tensor& target, const LossOptions& options = {});
/// The absolute difference. The two shapes must be equal: they do not broadcast.
/// Python takes the options from `reduction` on by keyword only.
Tensor l1_loss(const Tensor& input, const Tensor& target, const LossOptions& options = {});

/// Options of `binary_cross_entropy_with_logits`. Both weights are optional, and broadcast to the input.
struct BinaryCrossEntropyOptions {
  Tensor weight = {};  ///< Scales each element's loss.
  Reduction reduction = Reduction::mean;
  Tensor pos_weight = {};  ///< Scales the part of it that a target of 1 has.
};

/// The cross-entropy between sigmoid(input) and target probabilities of the same shape, with no overflow.
/// Python takes the options from `reduction` on by keyword only.
Tensor binary_cross_entropy_with_logits(const Tensor& input, const Tensor& target,
                                        const BinaryCrossEntropyOptions& options = {});

}  // namespace kiln
