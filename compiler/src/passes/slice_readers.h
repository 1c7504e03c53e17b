#pragma once

#include "rewriter.h"

/// Lets the readers of a matrix read it where it lies inside a larger one, so that nothing copies it out.
namespace kiln::detail {

/// Whether each reader's kernel could take `slice` in place of `matrix`, which `step` makes. Both have one shape and
/// lie by rows, and `matrix` is all of its storage.
bool can_read_slice(const Rewriter& rewriter, int step, const Tensor& matrix, const Tensor& slice);

/// Makes them do so, if they can. What wrote `matrix` is left for `drop_dead_calls`.
void read_slice(Rewriter& rewriter, int step, const Tensor& matrix, const Tensor& slice);

}  // namespace kiln::detail
