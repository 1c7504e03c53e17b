#include <algorithm>

#include "compare/nonzero.h"
#include "copy/fill.h"
#include "kiln/detail/expands_to.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// `value` as a number of the dtype's own kind, with which `where` keeps that dtype.
Scalar number_for(DType dtype, Scalar value) {
  if (is_floating(dtype)) return value;
  if (dtype == DType::boolean) return value.as<bool>();
  require_in("masked_fill", detail::fits_in(value, dtype), "the value ", value.as<double>(), " does not fit in ",
             dtype);
  return value.as<int64_t>();
}

/// Zeroes the elements of each matrix for which `is_cut(column, row + diagonal)`.
Tensor triangle(const char* name, const Tensor& x, int64_t diagonal, Tensor (*is_cut)(const Operand&, const Operand&)) {
  require_in(name, x.rank() >= 2, "needs at least two dimensions but got ", x.shape());
  const int64_t rows = x.size(-2), columns = x.size(-1), first = std::clamp(diagonal, -rows, columns);
  const TensorOptions options{.device = x.device()};
  return masked_fill(x, is_cut(arange(columns, options), arange(first, first + rows, 1, options).unsqueeze(1)), 0);
}

void infer_nonzero(Call& call) {
  const auto& [shape, found] = call.attrs<detail::NonzeroAttrs>();
  require(call.input(0).dtype() == DType::i64 && call.input(0).numel() == shape.numel(),
          "needs an i64 count for each element of ", shape);
  call.add_output({found, shape.rank()}, DType::i64);
}

void write_places(const Call& call) {
  const detail::NonzeroPlaces places(call);
  parallel_for(places.count, parallel_grain, [places](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) places(i);
  });
}

const Op& nonzero_op = define_op({
    .name = "nonzero",
    .infer = infer_nonzero,
    .kernels = {{.name = "places", .run = write_places}},
    .samples = []() -> std::vector<Sample> {
      return {{{tensor({1, 1, 2, 2, 3, 4})}, detail::NonzeroAttrs{{2, 1, 3}, 4}}};
    },
});

}  // namespace

Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value) {
  require_in("masked_fill", mask.dtype() == DType::boolean, "the mask must be bool, but is ", mask.dtype());
  require_in("masked_fill", detail::expands_to(mask.shape(), x.shape()), "the mask ", mask.shape(),
             " does not broadcast to the input's shape ", x.shape());
  return where(mask, number_for(x.dtype(), value), x);
}

Tensor nonzero(const Tensor& x) {
  if (detail::ExportTracer* tracer = detail::export_tracer()) return tracer->whole_op("nonzero")({x.detach()});
  detail::forbid_in_trace("nonzero");
  const Tensor so_far = cumsum(x.detach().to(DType::boolean).flatten(), 0);
  return nonzero_op({so_far}, detail::NonzeroAttrs{x.shape(), x.numel() > 0 ? so_far[-1].item<int64_t>() : 0});
}

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  require_in("masked_select", mask.dtype() == DType::boolean, "the mask must be bool, but is ", mask.dtype());
  const Shape shape = broadcast_shapes(x.shape(), mask.shape());
  return index(x.expand(shape).flatten(), {mask.expand(shape).flatten()});
}

Tensor tril(const Tensor& x, int64_t diagonal) { return triangle("tril", x, diagonal, gt); }
Tensor triu(const Tensor& x, int64_t diagonal) { return triangle("triu", x, diagonal, lt); }

}  // namespace kiln
