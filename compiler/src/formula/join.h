#pragma once

#include "formula.h"

/// The two ways in which the work of one launch moves into another. Neither asks whether the result can run, or is
/// faster: see tiling.h.
namespace kiln::detail {

/// Whether two arrays, each over the positions of its formula, may have an element in common.
bool may_overlap(const Formula& first, const Formula::Array& a, const Formula& second, const Formula::Array& b);

/// What does `first` and then `second`, which takes straight from `first` whatever that loads or stores. None if one
/// position would touch an element that another writes.
std::optional<FormulaList> join(FormulaList first, const FormulaList& second);

/// What does `reader`, but computes again, wherever it would load them, the values that `writer` stored in this
/// tensor's storage. It then loads what the writer loaded, or else stored. None if that takes a reduction.
std::optional<FormulaList> recompute(const FormulaList& writer, const Tensor& tensor, const FormulaList& reader);

}  // namespace kiln::detail
