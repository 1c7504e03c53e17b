#pragma once

#include "kiln/kernel/builtin_attrs.h"
#include "sketch.h"

/// The ops that take one entry from each line of a tensor, or give one to it, are written with a mask: each position
/// compares its number along the line with the index. So they join the work on the whole line that stands beside them.
namespace kiln::detail::sketching {

/// f32 holds each position of a line that is no longer.
inline constexpr int64_t longest_picked_line = 1 << 24;

/// `value` where the condition holds, and `other` elsewhere.
Term where(const Term& condition, const Term& value, const Term& other = 0.0);

/// A formula over the positions of `lines`, which lie along `dim`.
struct Picker : Sketch {
  Picker(const Tensor& lines, int dim);

  /// Whether the index names this position. It has size 1 along the lines.
  Term is_at(const Term& index);
  /// The same, where the call must report, by this name, an index that names none. `like` has the index's shape.
  Term is_at(const Term& index, const Tensor& like, const Call& call, const char* name);

  Axes line;
  Term position;
};

/// For a loss of classes with no weights, or its gradient. The headers of those ops have the maths.
struct ClassPicker : Picker {
  /// The reduced loss is divided by `total`, if that is a mean.
  ClassPicker(const Tensor& scores, const Tensor& labels, const NllLossAttrs& options, Tensor total);

  /// A tensor that has a value for each target, or one for all, beside the scores.
  Tensor beside_scores(const Tensor& values) const;
  /// A target's part of the loss, or of its gradient: 0 if it is ignored.
  Term share_of(const Term& value);

  int class_dim;
  Tensor divisor;
  NllLossAttrs attrs;
  Term target, counts;
};

FormulaList argmax_formula(const Call& call);
FormulaList argmin_formula(const Call& call);
FormulaList one_hot_formula(const Call& call);
// These three need an index of size 1 along its dimension.
FormulaList gather_formula(const Call& call);
FormulaList scatter_formula(const Call& call);
FormulaList scatter_add_formula(const Call& call);
FormulaList nll_loss_grad_formula(const Call& call);
FormulaList cross_entropy_grad_formula(const Call& call);

}  // namespace kiln::detail::sketching
