#include "kiln/kernel.h"

namespace kiln {
namespace {

void infer_expand(Call& call) {
  const Tensor& x = call.input(0);
  const auto& wanted = call.attrs<Shape>();
  require(wanted.rank() >= x.rank(), "cannot expand ", x.shape(), " to ", wanted, ", which has fewer dimensions");
  Shape shape = wanted;
  Strides strides = Shape::filled(shape.rank(), 0);
  for (int dim = -x.rank(); dim < 0; ++dim) {
    if (shape[dim] == -1) shape[dim] = x.shape()[dim];
    if (shape[dim] == x.shape()[dim]) {
      strides[dim] = x.strides()[dim];
    } else {
      require(x.shape()[dim] == 1, "cannot expand ", x.shape(), " to ", wanted, ": only a size of 1 can change");
    }
  }
  call.add_view(shape, strides);
}

const Op& expand_op = define_op({
    .name = "expand",
    .infer = infer_expand,
    .backward = [](const Backward& b) -> TensorList { return {sum_to_size(b.grad(), b.input_shape(0))}; },
    .samples = []() -> std::vector<Sample> {
      return {{{randn({3, 1}, {DType::f64})}, Shape{2, -1, 4}}, {{randn({}, {DType::f64})}, Shape{0}}};
    },
    .is_plain_view = true,
});

}  // namespace

Tensor Tensor::expand(const Shape& shape) const { return expand_op({*this}, shape); }

}  // namespace kiln
