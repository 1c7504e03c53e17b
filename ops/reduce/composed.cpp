// The reductions that are made of other ops.
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// The elements at `places`, which has size 1 along `dim`.
ValuesAndIndices picked(const Tensor& x, int dim, const Tensor& places, bool keepdim) {
  if (x.rank() == 0) return {x.clone(), places};
  const Tensor values = gather(x, dim, places);
  if (keepdim) return {values, places};
  return {values.squeeze(dim), places.squeeze(dim)};
}

}  // namespace

ValuesAndIndices max(const Tensor& x, int64_t dim, const ReduceOptions& options) {
  const int along = wrap_dim("max", dim, x.rank());
  return picked(x, along, argmax(x, along, {.keepdim = true}), options.keepdim);
}

ValuesAndIndices min(const Tensor& x, int64_t dim, const ReduceOptions& options) {
  const int along = wrap_dim("min", dim, x.rank());
  return picked(x, along, argmin(x, along, {.keepdim = true}), options.keepdim);
}

Tensor any(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  return sum(x.dtype() == DType::boolean ? x : x != 0, dims, options) > 0;
}

Tensor all(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  return sum(logical_not(x), dims, options) == 0;
}

}  // namespace kiln
