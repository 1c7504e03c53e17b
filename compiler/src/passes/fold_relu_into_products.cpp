#include "kiln/detail/fused_products.h"
#include "links.h"
#include "passes.h"

namespace kiln::detail {
namespace {

bool is_like(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && a.dtype() == b.dtype() && a.is_contiguous();
}

void fold_forward(Rewriter& rewriter, const Link& relu) {
  const Link linear = private_whole_source_of(rewriter, relu, 0, "linear");
  if (!linear) return;
  const Tensor& out = relu->output();
  if (!is_whole(out) || !is_like(out, relu->input(0)) || !takes_epilogue(*linear.call)) return;
  rewriter.replace({linear.step, relu.step}, {out}, [&]() -> TensorList {
    return {linear_relu(linear->input(0), linear->input(1), linear.optional_input(2)).view(out.shape())};
  });
}

void fold_backward(Rewriter& rewriter, const Link& relu_grad) {
  const Link matmul = private_whole_source_of(rewriter, relu_grad, 1, "matmul");
  if (!matmul) return;
  const Tensor &y = relu_grad->input(0), &dy = relu_grad->input(1), &out = relu_grad->output();
  if (!is_whole(out) || !is_like(out, dy) || !is_like(y, dy) || shares_storage(y, dy)) return;
  if (!takes_epilogue(*matmul.call)) return;
  rewriter.replace({matmul.step, relu_grad.step}, {out}, [&]() -> TensorList {
    return {matmul_relu_grad(matmul->input(0), matmul->input(1), y.view(matmul->output().shape())).view(out.shape())};
  });
}

}  // namespace

void fold_relu_into_products(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    fold_forward(rewriter, link_at(rewriter, step, "relu"));
    fold_backward(rewriter, link_at(rewriter, step, "relu_grad"));
  }
}

}  // namespace kiln::detail
