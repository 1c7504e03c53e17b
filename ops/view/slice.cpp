#include <algorithm>

#include "copy/elements.h"
#include "kiln/detail/op_attrs.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

using Slice = detail::SliceAttrs;

/// The part of `whole` that the slice takes.
detail::Layout part_of(detail::Layout whole, const Slice& slice) {
  whole.offset += slice.start * whole.strides[slice.dim];
  whole.shape[slice.dim] = slice.length;
  if (slice.length > 1) whole.strides[slice.dim] *= slice.step;
  return whole;
}

void infer_slice(Call& call) {
  const detail::Layout& whole = detail::impl_of(call.input(0));
  const detail::Layout part = part_of(whole, call.attrs<Slice>());
  call.add_view(part.shape, part.strides, part.offset - whole.offset);
}

void infer_slice_grad(Call& call) {
  const auto& slice = call.attrs<Slice>();
  Shape shape = call.input(0).shape();
  require(slice.dim < shape.rank() && shape[slice.dim] == slice.length, "the gradient ", shape, " does not have ",
          slice.length, " entries in dimension ", slice.dim);
  shape[slice.dim] = slice.size;
  call.add_output(shape, call.input(0).dtype());
}

void run_slice_grad(const Call& call) {
  const detail::TensorImpl& whole = detail::impl_of(call.output());
  detail::copy_elements(call, call.output(), 0);
  detail::copy_elements(call, detail::make_tensor(part_of(whole, call.attrs<Slice>()), whole.storage), call.input(0));
}

constexpr Slice sample_slice{.dim = 1, .size = 7, .start = 1, .length = 3, .step = 2};

const Op& slice_op = define_op({
    .name = "slice",
    .infer = infer_slice,
    .backward = [](const Backward& b) -> TensorList {
      static const Op& slice_grad = find_op("slice_grad");
      return {slice_grad({b.grad()}, b.raw_attrs())};
    },
    .samples = []() -> std::vector<Sample> {
      return {{{randn({2, 7}, {DType::f64})}, sample_slice}};
    },
    .is_plain_view = true,
    .has_fixed_samples = true,  // its attributes hold the size
});

const Op& slice_grad_op = define_op({
    .name = "slice_grad",
    .infer = infer_slice_grad,
    .kernels = detail::copying_kernels(run_slice_grad),
    .backward = [](const Backward& b) -> TensorList { return {slice_op({b.grad()}, b.raw_attrs())}; },
    .samples = []() -> std::vector<Sample> {
      return {{{randn({2, 3}, {DType::f64})}, sample_slice}};
    },
});

}  // namespace

Tensor Tensor::slice(int64_t dim, int64_t start, int64_t stop, int64_t step) const {
  require_in("slice", rank() > 0, "a tensor of rank 0 cannot be sliced");
  require_in("slice", step > 0, "the step must be positive, but is ", step);
  const int place = wrap_dim("slice", dim, rank());
  const int64_t entries = shape()[place];
  const auto bound = [&](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + entries : index, 0, entries);
  };
  if (detail::ExportTracer* tracer = detail::export_tracer()) tracer->note_bounds(start, stop);
  const int64_t span = bound(stop) - bound(start);
  return slice_op({*this}, Slice{place, entries, bound(start), span > 0 ? (span - 1) / step + 1 : 0, step});
}

Tensor Tensor::select(int64_t dim, int64_t index) const {
  require_in("select", rank() > 0, "a tensor of rank 0 cannot be indexed");
  const int64_t entries = shape()[wrap_dim("select", dim, rank())];
  require_in("select", index >= -entries && index < entries, "index ", index, " is outside dimension ", dim, " of ",
             shape());
  const int64_t start = index < 0 ? index + entries : index;
  return slice(dim, start, start + 1).squeeze(dim);
}

}  // namespace kiln
