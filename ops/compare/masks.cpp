#include <algorithm>
#include <bit>
#include <cmath>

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

/// Keeps the elements of each matrix on one diagonal and below it, or else above it.
Tensor triangle(const char* name, const Tensor& x, int64_t diagonal, bool keeps_lower) {
  require_in(name, x.rank() >= 2, "needs at least two dimensions but got ", x.shape());
  const int64_t rows = x.size(-2), columns = x.size(-1), first = std::clamp(diagonal, -rows, columns);
  const bool in_floats = is_floating(x.dtype()) && rows + columns < 1 << 24 && !detail::is_exporting();
  const TensorOptions options{in_floats ? DType::f32 : DType::i64, x.device()};
  const Tensor column = arange(columns, options), edge = arange(first, first + rows, 1, options).unsqueeze(1);
  if (!in_floats) return masked_fill(x, keeps_lower ? column > edge : column < edge, 0);
  // This op keeps its last operand where its first lies between the other two, in one pass and with no mask.
  static const Op& where_between = find_op("clamp_grad");
  const Operand low = keeps_lower ? Operand(0) : edge, high = keeps_lower ? Operand(edge) : HUGE_VAL;
  return apply_elementwise(where_between, {column, low, high, x}).to(x.dtype());
}

void infer_nonzero(Call& call) {
  const auto& [shape, found] = call.attrs<detail::NonzeroAttrs>();
  const int64_t chunk = detail::NonzeroPlaces::chunk, chunks = ceil_div(shape.numel(), chunk);
  require(call.input(0).dtype() == DType::boolean && call.input(0).shape() == Shape{chunks, chunk} &&
              call.input(1).dtype() == DType::i64 && call.input(1).numel() == chunks,
          "needs a mask of ", shape, " in chunks of ", chunk, ", and an i64 count for each");
  call.add_output({found, shape.rank()}, DType::i64);
}

void write_places(const Call& call) {
  const detail::NonzeroPlaces places(call);
  constexpr int chunk = detail::NonzeroPlaces::chunk;
  parallel_for(places.chunks, grain_for(chunk), [places](int64_t begin, int64_t end) {
    for (int64_t first = begin * chunk; first < end * chunk; first += chunk) {
      uint32_t bits = 0;  // a branch for each element would be hard to predict
      for (int i = 0; i < chunk; ++i) bits |= static_cast<uint32_t>(places.mask[first + i]) << i;
      for (; bits != 0; bits &= bits - 1) places.write(first + std::countr_zero(bits), std::popcount(bits));
    }
  });
}

TensorList in_counted_chunks(const Tensor& mask) {
  const int64_t chunk = detail::NonzeroPlaces::chunk, spare = ceil_div(mask.numel(), chunk) * chunk - mask.numel();
  const Tensor flat = mask.flatten();
  const Tensor chunks = (spare > 0 ? pad(flat, {0, spare}) : flat).view({(mask.numel() + spare) / chunk, chunk});
  return {chunks, cumsum(sum(chunks, 1), 0)};
}

const Op& nonzero_op = define_op({
    .name = "nonzero",
    .infer = infer_nonzero,
    .kernels = {{.name = "places", .run = write_places}},
    .samples = []() -> std::vector<Sample> {
      return {{in_counted_chunks(arange(42) % 3 != 1), detail::NonzeroAttrs{{2, 1, 21}, 28}}};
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
  const TensorList inputs = in_counted_chunks(x.detach().to(DType::boolean));
  return nonzero_op(inputs, detail::NonzeroAttrs{x.shape(), x.numel() > 0 ? inputs[1][-1].item<int64_t>() : 0});
}

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  require_in("masked_select", mask.dtype() == DType::boolean, "the mask must be bool, but is ", mask.dtype());
  const Shape shape = broadcast_shapes(x.shape(), mask.shape());
  return index(x.expand(shape).flatten(), {mask.expand(shape).flatten()});
}

Tensor tril(const Tensor& x, int64_t diagonal) { return triangle("tril", x, diagonal, true); }
Tensor triu(const Tensor& x, int64_t diagonal) { return triangle("triu", x, diagonal, false); }

}  // namespace kiln
