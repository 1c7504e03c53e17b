// The reductions that are made of other ops.
#include <algorithm>
#include <limits>

#include "elementwise/widened.h"
#include "kiln/autocast.h"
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

/// A power of two, and so an exact factor, that keeps squares in f32 from overflowing or vanishing.
Tensor scale_for_squares(const Tensor& x, const Dims& dims) {
  const Tensor top = amax(abs(x.detach()), dims, {.keepdim = true});
  return where(top > 0x1p40, 0x1p-72, where(top < 0x1p-30, 0x1p80, 1.0));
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

Tensor var(const Tensor& x, const Dims& dims, const VarOptions& options) {
  require_in("var", is_floating(x.dtype()), "needs a floating dtype but got ", x.dtype());
  const int64_t length = detail::reduced_length(x.shape(), detail::reduce_attrs("var", x, dims, options.keepdim));
  const Tensor wide = widened(x);
  // A large mean is rounded by as much as the values may differ, so what it leaves over is taken off too.
  const Tensor shifted = wide - mean(wide.detach(), dims, {.keepdim = true});
  const Tensor centred = shifted - mean(shifted, dims, {.keepdim = true});
  const double divisor = std::max(static_cast<double>(length) - options.correction, 0.0);
  return (sum(centred * centred, dims, {options.keepdim}) / divisor).to(x.dtype());
}

Tensor logsumexp(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  const detail::ReduceAttrs attrs = detail::reduce_attrs("logsumexp", x, dims, options.keepdim);
  const Tensor input = is_floating(x.dtype()) ? autocast_up(x) : x.to(DType::f32);
  if (x.numel() == 0) return log(sum(input, dims, options));
  const Tensor wide = widened(input);
  const Tensor top = amax(wide.detach(), dims, {.keepdim = true});
  // The shift is finite, since an infinity minus itself is NaN. The sum is at least 1 unless every element is -inf;
  // raising it there keeps the gradient at 0, and `top` still gives the result.
  const double most =
      wide.dtype() == DType::f64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  const Tensor total = sum(exp(wide - clamp(top, -most, most)), dims, options);
  return (log(clamp(total, 0.5)) + top.reshape(detail::reduced_shape(x.shape(), attrs))).to(input.dtype());
}

Tensor std(const Tensor& x, const Dims& dims, const VarOptions& options) {
  const Tensor wide = x.dtype() == DType::f16 || x.dtype() == DType::bf16 ? x.to(DType::f32) : x;
  const Tensor scale = wide.dtype() == DType::f32 && wide.numel() > 0 ? scale_for_squares(wide, dims) : Tensor();
  const Tensor variance = var(scale.defined() ? wide * scale : wide, dims, options);
  const Tensor root = sqrt(variance.requires_grad() ? masked_fill(variance, variance == 0, 0) : variance);
  return (scale.defined() ? root / scale.reshape(root.shape()) : root).to(x.dtype());
}

Tensor any(const Tensor& x, const Dims& dims, const ReduceOptions& options) { return sum(x != 0, dims, options) > 0; }

Tensor all(const Tensor& x, const Dims& dims, const ReduceOptions& options) { return sum(x == 0, dims, options) == 0; }

}  // namespace kiln
