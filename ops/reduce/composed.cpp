// The reductions that are made of other ops.
#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel.h"
#include "reduce/record.h"

namespace kiln {
namespace {

/// The elements at `places`, which has size 1 along `dim`.
ValuesAndIndices picked(const Tensor& x, int dim, const Tensor& places, bool keepdim) {
  if (x.rank() == 0) return {x.clone(), places};
  const Tensor values = gather(x, dim, places);
  if (keepdim) return {values, places};
  return {values.squeeze(dim), places.squeeze(dim)};
}

/// The product along a dimension that is not empty, which stays, with size 1. Multiplying halves needs no division, so
/// every derivative is right where elements are 0.
Tensor product_along(Tensor x, int dim) {
  Tensor odd;
  for (int64_t size = x.size(dim); size > 1; size /= 2) {
    const TensorList parts = split(x, size / 2, dim);
    x = parts[0] * parts[1];
    if (size % 2 == 1) odd = odd.defined() ? odd * parts[2] : parts[2];
  }
  return odd.defined() ? x * odd : x;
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

Tensor prod(const Tensor& x, const Dims& dim, const ReduceOptions& options) {
  const detail::ReduceAttrs attrs = detail::reduce_attrs("prod", x, dim, options.keepdim);
  const Tensor input = is_floating(x.dtype()) ? autocast_up(x) : x.to(DType::i64);
  if (detail::ExportTracer* tracer = detail::export_tracer()) return tracer->whole_op("prod")({input}, attrs);
  const int64_t length = detail::reduced_length(x.shape(), attrs);
  if (length <= 1) return sum(input, dim, options) + (1 - length);
  Tensor product = widened(input);
  for (int along = 0; along < x.rank(); ++along) {
    if (detail::has_dim(attrs.reduced, along)) product = product_along(product, along);
  }
  return product.reshape(detail::reduced_shape(x.shape(), attrs)).to(input.dtype());
}

Tensor any(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  return sum(x.dtype() == DType::boolean ? x : x != 0, dims, options) > 0;
}

Tensor all(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  return sum(logical_not(x), dims, options) == 0;
}

}  // namespace kiln
