#include "kiln/autocast.h"
#include "kiln/kernel.h"
#include "matmul/gemm.h"

namespace kiln {
namespace {

/// Which operands lay transposed. Their gradients do too, so that a weight used through a transposed view gets a
/// contiguous gradient.
struct Orientation {
  bool a_transposed = false;
  bool b_transposed = false;
};

Tensor product(const Tensor& a, const Tensor& b);

Tensor transposed(const Tensor& matrices) { return matrices.transpose(-1, -2); }

Shape batch_of(const Tensor& matrices) { return matrices.shape().slice(0, matrices.rank() - 2); }

Shape with_last(Shape shape, int64_t size) {
  shape[-1] = size;
  return shape;
}

/// [..., columns] as one matrix.
Tensor as_rows(const Tensor& x) {
  return x.rank() == 2 ? x : x.reshape({x.shape().slice(0, x.rank() - 1).numel(), x.size(-1)});
}

Tensor sample(const Shape& shape) { return randn(shape, {.dtype = DType::f64}); }

Cost cost_of_product(const Call& call) {
  auto bytes = static_cast<double>(call.output().nbytes());
  for (const Tensor& input : call.inputs()) bytes += input.defined() ? static_cast<double>(input.nbytes()) : 0;
  return {bytes, 2 * static_cast<double>(call.output().numel()) * static_cast<double>(call.input(0).size(-1))};
}

void infer_matmul(Call& call) {
  const Tensor& a = call.input(0);
  const Tensor& b = call.input(1);
  require(a.rank() >= 2 && b.rank() >= 2 && batch_of(a) == batch_of(b) && a.size(-1) == b.size(-2),
          "needs [..., m, k] and [..., k, n] with the same batch but got ", a.shape(), " and ", b.shape());
  require(is_floating(a.dtype()) && a.dtype() == b.dtype(), "needs two tensors of one floating dtype but got ",
          a.dtype(), " and ", b.dtype());
  call.add_output(with_last(a.shape(), b.size(-1)), a.dtype());
}

TensorList matmul_backward(const Backward& back) {
  const Orientation lay = back.raw_attrs().empty() ? Orientation{} : back.attrs<Orientation>();
  const auto oriented = [](bool transpose, const Tensor& left, const Tensor& right) {
    return transpose ? transposed(product(transposed(right), transposed(left))) : product(left, right);
  };
  return {back.needs(0) ? oriented(lay.a_transposed, back.grad(), transposed(back.input(1))) : Tensor(),
          back.needs(1) ? oriented(lay.b_transposed, transposed(back.input(0)), back.grad()) : Tensor()};
}

const Op& matmul_op = define_op({
    .name = "matmul",
    .infer = infer_matmul,
    .keeps = {keep_input(0, 1), keep_input(1, 0)},
    .backward = matmul_backward,
    .samples =
        [] {
          return std::vector<Sample>{
              {{sample({3, 4}), sample({4, 5})}},
              {{transposed(sample({4, 3})), transposed(sample({2, 4}))}, Orientation{true, true}},
              {{sample({2, 2, 1, 3}), sample({2, 2, 3, 2})}},
              {{sample({2, 0}), sample({0, 3})}},
              {{sample({0, 2}), sample({2, 3})}},
          };
        },
    .cost = cost_of_product,
});

/// The op, after copying just the operand whose strides no library takes.
Tensor product(const Tensor& a, const Tensor& b) {
  const auto a_layout = detail::batch_layout(a);
  const auto b_layout = detail::batch_layout(b);
  return matmul_op({a_layout ? a : a.contiguous(), b_layout ? b : b.contiguous()},
                   Orientation{a_layout && a_layout->transposed, b_layout && b_layout->transposed});
}

bool batches_broadcast(const Tensor& a, const Tensor& b) {
  for (int back = 3; back <= std::min(a.rank(), b.rank()); ++back) {
    if (a.size(-back) != b.size(-back) && a.size(-back) != 1 && b.size(-back) != 1) return false;
  }
  return true;
}

Tensor with_batch(const Tensor& matrices, Shape shape) {
  shape.push_back(matrices.size(-2));
  shape.push_back(matrices.size(-1));
  return shape == matrices.shape() ? matrices : matrices.expand(shape);
}

void infer_linear(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor& weight = call.input(1);
  require(weight.rank() == 2, "the weight must be [out, in] but is ", weight.shape());
  require(x.rank() >= 1 && x.size(-1) == weight.size(1), "input is ", x.shape(), " but the weight ", weight.shape(),
          " needs ", weight.size(1), " features");
  require(is_floating(x.dtype()), "needs a floating input but got ", x.dtype());
  require(weight.dtype() == x.dtype(), "input is ", x.dtype(), " but the weight is ", weight.dtype());
  if (call.has_input(2)) {
    const Tensor& bias = call.input(2);
    require(bias.shape() == Shape{weight.size(0)}, "the bias is ", bias.shape(), " but the weight ", weight.shape(),
            " needs [", weight.size(0), "]");
    require(bias.dtype() == x.dtype(), "input is ", x.dtype(), " but the bias is ", bias.dtype());
  }
  call.add_output(with_last(x.shape(), weight.size(0)), x.dtype());
}

TensorList linear_backward(const Backward& back) {
  const Tensor dy = as_rows(back.grad());
  TensorList grads(back.has_input(2) ? 3 : 2);
  if (back.needs(0)) {
    grads[0] = product(dy, back.input(1));
    if (back.input_shape(0).rank() != 2) grads[0] = grads[0].view(back.input_shape(0));
  }
  if (back.needs(1)) grads[1] = product(transposed(dy), as_rows(back.input(0)));
  if (back.needs(2)) grads[2] = sum(dy, 0);
  return grads;
}

const Op& linear_op = define_op({
    .name = "linear",
    .infer = infer_linear,
    .keeps = {keep_input(0, 1), keep_input(1, 0)},
    .backward = linear_backward,
    .samples =
        [] {
          return std::vector<Sample>{
              {{sample({3, 4}), sample({5, 4}), sample({5})}}, {{sample({2, 2, 3}), sample({2, 3})}},
              {{sample({3}), sample({1, 3}), sample({1})}},    {{sample({2, 0}), sample({3, 0}), sample({3})}},
              {{sample({0, 2}), sample({3, 2}), sample({3})}},
          };
        },
    .cost = cost_of_product,
});

}  // namespace

Tensor matmul(const Tensor& x, const Tensor& other) {
  require_in("matmul", x.rank() >= 1 && other.rank() >= 1, "needs vectors or matrices but got ", x.shape(), " and ",
             other.shape());
  const int64_t rows = other.size(other.rank() == 1 ? 0 : -2);
  require_in("matmul", x.size(-1) == rows, "cannot multiply ", x.shape(), " by ", other.shape(), ": ", x.size(-1),
             " columns against ", rows, " rows");
  require_in("matmul", batches_broadcast(x, other), "the batches of ", x.shape(), " and ", other.shape(),
             " do not broadcast");

  if (other.rank() == 1) return matmul(x, other.unsqueeze(1)).squeeze(-1);
  if (x.rank() == 1) return matmul(x.unsqueeze(0), other).squeeze(-2);
  const Tensor left = autocast_down(x), right = autocast_down(other);
  // One large product beats a batch of small ones, and b's gradient then needs no sum over the batch.
  if (x.rank() > 2 && other.rank() == 2) return product(as_rows(left), right).view(with_last(x.shape(), other.size(1)));
  const Shape batch = broadcast_shapes(batch_of(x), batch_of(other));
  return product(with_batch(left, batch), with_batch(right, batch));
}

Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  return linear_op({autocast_down(input), autocast_down(weight), autocast_down(bias)});
}

}  // namespace kiln
