#include "copy/elements.h"
#include "copy/fill.h"
#include "elementwise/widened.h"
#include "kiln/detail/op_attrs.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel.h"
#include "remap/remap.h"

namespace kiln {
namespace {

using detail::PadAttrs;

void infer_pad(Call& call) {
  const Tensor& x = call.input(0);
  const auto& attrs = call.attrs<PadAttrs>();
  const PadMode mode = attrs.options.mode;
  Shape shape = x.shape();
  for (int dim = 0; dim < x.rank(); ++dim) {
    const int64_t size = shape[dim], before = attrs.before[dim], after = attrs.after[dim];
    const auto check = [&](bool holds, const char* reason) {
      require(holds, "cannot add ", before, " and ", after, " entries to dimension ", dim, " of ", x.shape(), ": ",
              reason);
    };
    const int64_t most = std::max(before, after);
    check(most < INT64_MAX / 4 && std::min(before, after) > INT64_MIN / 4, "that is too many");
    shape[dim] += before + after;
    check(shape[dim] >= 0, "that cuts more than there is");
    if (most <= 0) continue;
    check(mode != PadMode::reflect || most < size, "a reflection must be shorter than the dimension");
    check(mode != PadMode::circular || most <= size, "it can wrap round only once");
    check(mode != PadMode::replicate || size > 0, "there is no edge to repeat");
  }
  detail::require_fits(attrs.options.value, x.dtype());
  detail::check_shape(shape);
  call.add_output(shape, x.dtype(), strides_like(shape, x));
}

void run_pad(const Call& call) {
  const auto& attrs = call.attrs<PadAttrs>();
  detail::AxisMaps axes;
  for (int dim = 0; dim < max_rank; ++dim) axes[dim] = {.shift = attrs.before[dim], .mode = attrs.options.mode};
  detail::run_remap(call, axes, attrs.options.value);
}

/// Adds the gradient of one dimension's borders, which have `before` and `after` entries, to the entries that they
/// show, and returns a view of the rest.
Tensor fold_borders(const Tensor& grad, int dim, int64_t before, int64_t after, PadMode mode) {
  const int64_t size = grad.size(dim) - before - after;
  Tensor middle = narrow(grad, dim, before, size);
  for (const bool is_first : {true, false}) {
    const int64_t width = is_first ? before : after;
    if (width == 0) continue;
    const Tensor border = narrow(grad, dim, is_first ? 0 : before + size, width);
    if (mode == PadMode::reflect) narrow(middle, dim, is_first ? 1 : size - 1 - width, width) += flip(border, dim);
    if (mode == PadMode::circular) narrow(middle, dim, is_first ? size - width : 0, width) += border;
    if (mode == PadMode::replicate) narrow(middle, dim, is_first ? 0 : size - 1, 1) += sum(border, dim, {true});
  }
  return middle;
}

TensorList pad_backward(const Backward& b);

std::vector<Sample> pad_samples() {
  const auto sample = [](const Shape& shape, const PadAttrs& attrs) {
    return Sample{{randn(shape, {DType::f64})}, attrs};
  };
  return {sample({2, 3, 5}, {{0, 1, 2}, {0, -1, 1}, {.value = 1.5}}),
          sample({2, 8}, {{1}, {2}}),
          sample({3, 4}, {{2, -1}, {1, 3}, {PadMode::reflect}}),
          sample({2, 3}, {{0, 4}, {3, 0}, {PadMode::replicate}}),
          sample({3, 2}, {{3, 1}, {1, 1}, {PadMode::circular}}),
          sample({0, 2}, {{1}, {1}})};
}

const Op& pad_op = define_op({
    .name = "pad",
    .infer = infer_pad,
    .kernels = detail::copying_kernels(run_pad),
    .backward = pad_backward,
    .samples = pad_samples,
});

TensorList pad_backward(const Backward& b) {
  const auto& attrs = b.attrs<PadAttrs>();
  const PadMode mode = attrs.options.mode;
  // Zeros take the place of what was cut. Borders of a constant are cut in turn, and others folded in.
  const int64_t least = mode == PadMode::constant ? INT64_MIN : 0;
  PadAttrs opposite;
  for (int dim = 0; dim < max_rank; ++dim) {
    opposite.before[dim] = std::max(-attrs.before[dim], least);
    opposite.after[dim] = std::max(-attrs.after[dim], least);
  }
  if (mode == PadMode::constant) return {pad_op({b.grad()}, opposite)};
  Tensor grad = pad_op({widened(b.grad())}, opposite);
  for (int dim = 0; dim < grad.rank(); ++dim)
    grad =
        fold_borders(grad, dim, std::max<int64_t>(attrs.before[dim], 0), std::max<int64_t>(attrs.after[dim], 0), mode);
  return {pad_op({grad}, PadAttrs{})};  // a copy in the same order, with no gaps where the borders were
}

}  // namespace

Tensor pad(const Tensor& input, const std::vector<int64_t>& amounts, const PadOptions& options) {
  require_in("pad", amounts.size() % 2 == 0 && std::ssize(amounts) <= 2 * input.rank(),
             "needs two amounts for each of up to ", input.rank(), " dimensions of ", input.shape(), " but got ",
             amounts.size());
  require_in("pad", options.mode == PadMode::constant || options.value.as<double>() == 0,
             "only the constant mode takes a value, but got ", options.value.as<double>());
  PadAttrs attrs{.options = options};
  Tensor kept = input;
  for (size_t i = 0; i < amounts.size(); i += 2) {
    const int dim = input.rank() - 1 - static_cast<int>(i / 2);
    int64_t before = amounts[i], after = amounts[i + 1];
    // As in PyTorch, what is cut from one end does not come round at the other.
    const int64_t least = std::min(before, after), size = input.shape()[dim];
    if (options.mode == PadMode::circular && least < 0 && least >= -size && std::max(before, after) > 0) {
      kept = before < 0 ? kept.slice(dim, -before) : kept.slice(dim, 0, size + after);
      (before < 0 ? before : after) = 0;
    }
    attrs.before[dim] = before;
    attrs.after[dim] = after;
  }
  return pad_op({kept}, attrs);
}

}  // namespace kiln
