#include <numeric>
#include <utility>

#include "kiln/detail/tensor_access.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

void infer_permute(Call& call) {
  const Tensor& x = call.input(0);
  const auto& order = call.attrs<Shape>();
  require(order.rank() == x.rank(), "the order ", order, " must name each dimension of ", x.shape(), " once");
  Shape shape = order, strides = order;
  bool taken[max_rank] = {};
  for (int i = 0; i < order.rank(); ++i) {
    const int dim = wrap_dim("permute", order[i], x.rank());
    require(!std::exchange(taken[dim], true), "the order ", order, " names dimension ", dim, " twice");
    shape[i] = x.shape()[dim];
    strides[i] = x.strides()[dim];
  }
  call.add_view(shape, strides);
}

TensorList permute_backward(const Backward& b) { return {b.grad().permute(detail::inverse_of(b.attrs<Shape>()))}; }

const Op& permute_op = define_op({
    .name = "permute",
    .infer = infer_permute,
    .backward = permute_backward,
    .samples = []() -> std::vector<Sample> {
      return {{{randn({2, 3, 4}, {DType::f64})}, Shape{1, -1, 0}}};
    },
    .is_plain_view = true,
});

}  // namespace

Tensor Tensor::permute(const Shape& order) const { return permute_op({*this}, order); }

Tensor Tensor::transpose(int64_t a, int64_t b) const {
  Shape order = shape();
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[wrap_dim("transpose", a, rank())], order[wrap_dim("transpose", b, rank())]);
  return permute(order);
}

Tensor Tensor::t() const {
  require_in("t", rank() <= 2, "needs at most 2 dimensions but the input is ", shape(), "; use transpose");
  return transpose(0, -1);
}

}  // namespace kiln
