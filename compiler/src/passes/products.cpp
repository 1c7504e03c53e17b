// Matrix products that take over the work of the op after them.

#include "kiln/detail/fused_products.h"
#include "passes.h"

namespace kiln::detail {
namespace {

bool is_contiguous_like(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && a.dtype() == b.dtype() && a.is_contiguous();
}

}  // namespace

void fold_relu_into_linear(Rewriter& rewriter, const Link& relu) {
  const Link linear = private_whole_source_of(rewriter, relu, 0, "linear");
  if (!linear) return;
  const Tensor& out = relu->output();
  if (!is_whole(out) || !is_contiguous_like(out, relu->input(0)) || !takes_epilogue(*linear.call)) return;
  rewriter.replace({linear.step, relu.step}, {out}, [&]() -> TensorList {
    const Tensor &x = linear->input(slot::Layer::x), &weight = linear->input(slot::Layer::weight);
    return {linear_relu(x, weight, linear.optional_input(slot::Layer::bias)).view(out.shape())};
  });
}

void fold_relu_grad_into_matmul(Rewriter& rewriter, const Link& mask) {
  const Link matmul = private_whole_source_of(rewriter, mask, slot::ReluGrad::dy, "matmul");
  if (!matmul) return;
  const Tensor &y = mask->input(slot::ReluGrad::y), &dy = mask->input(slot::ReluGrad::dy), &out = mask->output();
  if (!is_whole(out) || !is_contiguous_like(out, dy) || !is_contiguous_like(y, dy) || shares_storage(y, dy)) return;
  if (!takes_epilogue(*matmul.call)) return;
  rewriter.replace({matmul.step, mask.step}, {out}, [&]() -> TensorList {
    const Tensor &a = matmul->input(slot::Matmul::a), &b = matmul->input(slot::Matmul::b);
    return {matmul_relu_grad(a, b, y.view(matmul->output().shape())).view(out.shape())};
  });
}

// The weight's gradient is dy' x, and the bias's is the sum of each row of dy'.
void fold_bias_grad_into_matmul(Rewriter& rewriter, const Link& matmul) {
  if (!is_whole(matmul->output()) || !takes_epilogue(*matmul.call)) return;
  const Tensor &a = matmul->input(slot::Matmul::a), &b = matmul->input(slot::Matmul::b);
  for (const int reader : rewriter.readers(matmul.step, a)) {
    const Link sum = link_at(rewriter, reader, "sum");
    if (!sums_over(sum, 2, {0}) || !is_same_view(sum->input(0).transpose(0, 1), a) || !is_whole(sum->output()))
      continue;
    if (uses_storage(*sum.call, matmul->output()) || uses_storage(*matmul.call, sum->output())) continue;
    rewriter.replace({matmul.step, reader}, {matmul->output(), sum->output()}, [&]() -> TensorList {
      const TensorList grads = matmul_row_sums(a, b);
      return {grads[slot::ParameterGrads::dweight], grads[slot::ParameterGrads::dbias].view(sum->output().shape())};
    });
    return;
  }
}

// Not for f16, whose overflow in a gradient is what tells a loss scaler to skip the step.
void widen_product(Rewriter& rewriter, const Link& cast) {
  const Link matmul = private_whole_source_of(rewriter, cast, 0, "matmul");
  if (!matmul || matmul->output().rank() != 2 || matmul->output().dtype() != DType::bf16) return;
  const Tensor& wide = cast->output();
  if (wide.dtype() != DType::f32 || !is_whole(wide)) return;
  rewriter.replace({matmul.step, cast.step}, {wide}, [&]() -> TensorList {
    return {matmul_wide(matmul->input(slot::Matmul::a), matmul->input(slot::Matmul::b)).view(wide.shape())};
  });
}

}  // namespace kiln::detail
