#pragma once

#include "copy/elements.h"
#include "index/selection.h"
#include "kiln/detail/tensor_access.h"

/// The ops whose index has an entry for each element that they move:
///
///   gather(x, index) -> the elements, in the index's shape
///   scatter_add(source, index, x or none for zeros) -> the sums
///   scatter(source, index, x) -> x with the source's elements in it.
///
/// Outside the one dimension, all their tensors have the same sizes.
namespace kiln::detail {

/// An operand for a loop: `like`'s first element, and other sizes and strides.
inline Tensor restrided(const Tensor& like, const Shape& shape, const Strides& strides) {
  Layout layout = impl_of(like);
  layout.shape = shape;
  layout.strides = strides;
  return make_tensor(layout, impl_of(like).storage);
}

/// For each place in `shape`, the start of the line of `x` along `dim` that it looks into.
inline Tensor lines_of(const Tensor& x, int dim, const Shape& shape) {
  Strides strides = x.strides();
  strides[dim] = 0;
  return restrided(x, shape, strides);
}

/// A walk over gather's output. Operand 0 is the index, and operand 1 the lines of x.
inline ElementwiseLoop gather_loop(const Call& call) {
  const Tensor lines = lines_of(call.input(0), call.attrs<SelectAttrs>().dim, call.input(1).shape());
  return make_loop(call.output(), {call.input(1), lines}, nullptr, DType::i64);
}

/// Where a run along the loop's innermost dimension starts in one of its arrays.
inline int64_t start_of_run(const ElementwiseLoop& loop, const LoopArray& array, int64_t run) {
  int64_t offset = 0;
  for (int dim = 1; dim + 1 < loop.rank; run /= loop.sizes[dim++]) offset += run % loop.sizes[dim] * array.strides[dim];
  return offset + run * array.strides[loop.rank - 1];
}

/// The index's shape, with 1 for each dimension but `dim` along which it is expanded.
inline Shape distinct_shape(const Tensor& index, int dim) {
  Shape shape = index.shape();
  for (int other = 0; other < index.rank(); ++other) {
    if (other != dim && index.strides()[other] == 0) shape[other] = std::min<int64_t>(shape[other], 1);
  }
  return shape;
}

/// A walk over the corner `shape` of scatter's index, in row-major order. The operands are the index, the lines of the
/// output and the source, and then any `extra`.
inline ElementwiseLoop scatter_loop(const Call& call, const Shape& shape, const Tensor& extra = {}) {
  const Tensor &source = call.input(0), &index = call.input(1);
  TensorList operands = {restrided(index, shape, index.strides()),
                         lines_of(call.output(), call.attrs<SelectAttrs>().dim, shape),
                         restrided(source, shape, source.strides())};
  if (extra.defined()) operands.push_back(extra);
  return make_loop(restrided(index, shape, contiguous_strides(shape)), operands, nullptr, DType::i64);
}

/// scatter_add's sizes, where the index is [outer, count, inner] as the source is.
inline Selection scatter_selection(const Call& call) {
  Selection selection(call);
  selection.count = call.input(1).size(call.attrs<SelectAttrs>().dim);
  return selection;
}

/// Gives the output of scatter_add or scatter the values that it starts from.
inline void start_from_input(const Call& call) {
  copy_elements(call, call.output(), call.has_input(2) ? Operand(call.input(2)) : Operand(0));
}

/// Checks the operands of a scattering op, and gives x's shape.
Shape check_scatter(const Call& call);
std::vector<Sample> scatter_samples();

/// Checks the arguments of `function`, which may be larger than the index, and has `scatter` work on the parts that
/// the index reaches.
using ScatterFunction = Tensor (*)(const Tensor& source, const Tensor& index, const Tensor& x, const SelectAttrs&);
Tensor scatter_within(std::string_view function, ScatterFunction scatter, const Tensor& x, int64_t dim,
                      const Tensor& index, const Tensor& src);

}  // namespace kiln::detail
