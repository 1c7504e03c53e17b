#include <algorithm>
#include <optional>

#include "kiln/detail/tensor_access.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// `wanted` with its -1, if it has one, worked out.
Shape resolve(std::string_view function, const Tensor& x, const Shape& wanted) {
  Shape shape = wanted;
  int64_t* const open = std::find(shape.begin(), shape.end(), -1);
  if (open != shape.end()) *open = 1;
  const bool is_valid = std::all_of(shape.begin(), shape.end(), [](int64_t size) { return size >= 0; });
  require_in(function, is_valid, "shape ", wanted, " may have one -1, and no other negative size");
  detail::check_shape(shape);
  const bool is_clear = open == shape.end() || shape.numel() > 0;
  if (open != shape.end() && is_clear) *open = x.numel() / shape.numel();
  require_in(function, is_clear && shape.numel() == x.numel(), "cannot arrange the ", x.numel(), " elements of ",
             x.shape(), " as ", wanted);
  return shape;
}

/// Strides that read x's elements in order as `shape`, if there are any. x falls into runs of dimensions that
/// continue one another in memory, and no new dimension may straddle two runs.
std::optional<Strides> view_strides(const Tensor& x, const Shape& shape) {
  if (x.is_contiguous()) return contiguous_strides(shape);
  Strides strides = shape;
  int next = x.rank() - 1;
  int64_t left_in_run = 1, stride = 1;
  for (int dim = shape.rank() - 1; dim >= 0; --dim) {
    if (left_in_run == 1 && shape[dim] != 1) {
      while (x.shape()[next] == 1) --next;
      stride = x.strides()[next];
      for (; next >= 0 && (x.shape()[next] == 1 || x.strides()[next] == stride * left_in_run); --next)
        left_in_run *= x.shape()[next];
    }
    if (left_in_run % shape[dim] != 0) return std::nullopt;
    strides[dim] = stride;
    stride *= shape[dim];
    left_in_run /= shape[dim];
  }
  return strides;
}

void infer_view(Call& call) {
  const Tensor& x = call.input(0);
  const Shape shape = resolve("view", x, call.attrs<Shape>());
  const std::optional<Strides> strides = view_strides(x, shape);
  if (!strides)
    fail("a tensor of shape ", x.shape(), " with strides ", x.strides(), " cannot be seen as ", shape,
         " without a copy: use reshape");
  call.add_view(shape, *strides);
}

std::vector<Sample> view_samples() {
  return {{{randn({2, 6}, {DType::f64})}, Shape{2, -1, 3}},
          {{randn({}, {DType::f64})}, Shape{1, 1}},
          {{randn({0, 3}, {DType::f64})}, Shape{3, 0}}};
}

const Op& view_op = define_op({
    .name = "view",
    .infer = infer_view,
    .backward = [](const Backward& b) -> TensorList { return {b.grad().reshape(b.input_shape(0))}; },
    .samples = view_samples,
    .is_plain_view = true,
});

}  // namespace

Tensor Tensor::view(const Shape& shape) const { return view_op({*this}, shape); }

Tensor Tensor::reshape(const Shape& shape) const {
  const Shape resolved = resolve("reshape", *this, shape);
  return (view_strides(*this, resolved) ? *this : clone()).view(resolved);
}

Tensor Tensor::flatten(int64_t first, int64_t last) const {
  const int from = wrap_dim("flatten", first, rank()), to = wrap_dim("flatten", last, rank());
  require_in("flatten", from <= to, "dimension ", first, " comes after dimension ", last, " in ", shape());
  if (rank() == 0) return view({1});
  Shape flat = shape();
  for (int dim = to; dim > from; --dim) {
    flat[from] *= flat[dim];
    flat.erase(dim);
  }
  return reshape(flat);
}

Tensor Tensor::squeeze() const { return kiln::squeeze(*this); }

Tensor Tensor::squeeze(int64_t dim) const {
  const int place = wrap_dim("squeeze", dim, rank());
  Shape squeezed = shape();
  if (rank() > 0 && squeezed[place] == 1) squeezed.erase(place);
  return view(squeezed);
}

Tensor Tensor::unsqueeze(int64_t dim) const {
  Shape widened = shape();
  widened.insert(wrap_dim("unsqueeze", dim, rank() + 1), 1);
  return view(widened);
}

}  // namespace kiln
