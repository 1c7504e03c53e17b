#pragma once

#include "index/gather.h"

namespace kiln::detail {

/// What a call of scatter or scatter_ writes. The first starts as a copy of x.
inline const Tensor& start_scatter(const Call& call) {
  if (call.writes(2)) return call.input(2);
  start_from_input(call);
  return call.output();
}

/// A walk over the corner `shape` of the index, in row-major order. The operands are the index, the lines of the target
/// and the source, and then any `extra`.
inline ElementwiseLoop scatter_loop(const Call& call, const Tensor& target, const Shape& shape,
                                    const Tensor& extra = {}) {
  const Tensor &source = call.input(0), &index = call.input(1);
  TensorList operands = {restrided(index, shape, index.strides()),
                         lines_of(target, call.attrs<SelectAttrs>().dim, shape),
                         restrided(source, shape, source.strides())};
  if (extra.defined()) operands.push_back(extra);
  return make_loop(restrided(index, shape, contiguous_strides(shape)), operands, nullptr, DType::i64);
}

}  // namespace kiln::detail
