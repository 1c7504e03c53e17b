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

/// Options of `huber_loss`.
struct HuberLossOptions {
  Reduction reduction = Reduction::mean;
  double delta = 1.0;
};

/// Half the squared difference up to a difference of `delta`, and from there a line of slope `delta`. The two shapes
/// must be equal.
Tensor huber_loss(const Tensor& input, const Tensor& target, const HuberLossOptions& options = {});

/// Options of `smooth_l1_loss`.
struct SmoothL1LossOptions {
  Reduction reduction = Reduction::mean;
  double beta = 1.0;
};

/// `huber_loss` with a delta of `beta`, divided by `beta`; for a `beta` of 0, `l1_loss`.
/// Python takes the options from `reduction` on by keyword only.
Tensor smooth_l1_loss(const Tensor& input, const Tensor& target, const SmoothL1LossOptions& options = {});

/// What `kl_div` does with its terms. `batchmean` is the mean divergence of the batch's rows; `mean` is that of all
/// terms.
enum class KlReduction : uint8_t { none, mean, sum, batchmean };

/// Options of `kl_div`.
struct KlDivOptions {
  KlReduction reduction = KlReduction::mean;
  bool log_target = false;  ///< Whether the target holds log-probabilities too.
};

/// The Kullback-Leibler divergence target * (log(target) - input), for log-probabilities `input` and probabilities
/// `target` of one shape. A probability of 0 gives 0. Python takes the options from `reduction` on by keyword only.
Tensor kl_div(const Tensor& input, const Tensor& target, const KlDivOptions& options = {});

/// Options of `binary_cross_entropy`.
struct WeightedLossOptions {
  Tensor weight = {};  ///< Optional, and broadcast to the input: scales each element's loss.
  Reduction reduction = Reduction::mean;
};

/// The cross-entropy between probabilities of one shape, with each logarithm held above -100. An input outside [0, 1]
/// gives NaN. Python takes the options from `reduction` on by keyword only.
Tensor binary_cross_entropy(const Tensor& input, const Tensor& target, const WeightedLossOptions& options = {});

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
