#include "kiln/detail/fused_products.h"

#include "kiln/detail/dispatch.h"
#include "kiln/kernel.h"
#include "matmul/products.h"

namespace kiln::detail {
namespace {

Tensor sample(const Shape& shape) { return randn(shape, {.dtype = DType::f64}); }

/// Operands of several tiles and of a partial one, either way round, and with no terms or no columns.
std::vector<Sample> matrix_samples() {
  return {{{sample({35, 19}), sample({19, 37})}},
          {{sample({12, 8}).transpose(0, 1), sample({4, 12}).transpose(0, 1)}},
          {{sample({2, 0}), sample({0, 3})}},
          {{sample({2, 3}), sample({3, 0})}}};
}

Cost cost_of_product(const Call& call) { return find_op("matmul").record().cost(call); }

void infer_matrices(Call& call, bool is_wide = false) {
  const Tensor &a = call.input(0), &b = call.input(1);
  require(a.rank() == 2 && b.rank() == 2 && a.size(1) == b.size(0), "needs [m, k] and [k, n] but got ", a.shape(),
          " and ", b.shape());
  require(is_floating(a.dtype()) && a.dtype() == b.dtype(), "needs two tensors of one floating dtype but got ",
          a.dtype(), " and ", b.dtype());
  call.add_output({a.size(0), b.size(1)}, is_wide ? compute_dtype(a.dtype()) : a.dtype());
}

const Op& linear_relu_op = define_op({
    .name = "linear_relu",
    .infer = [](Call& call) { find_op("linear").record().infer(call); },
    .samples = [] { return find_op("linear").record().samples(); },
    .reference = [](const TensorList& inputs, const Attrs&) -> TensorList { return {relu(find_op("linear")(inputs))}; },
    .cost = cost_of_product,
});

const Op& matmul_relu_grad_op = define_op({
    .name = "matmul_relu_grad",
    .infer =
        [](Call& call) {
          infer_matrices(call);
          const Tensor &y = call.input(2), &product = call.output();
          require(y.shape() == product.shape() && y.dtype() == product.dtype(), "the relu's output is ", y.dtype(), " ",
                  y.shape(), " but the product is ", product.dtype(), " ", product.shape());
        },
    .samples =
        [] {
          std::vector<Sample> samples = matrix_samples();
          for (Sample& each : samples)
            each.inputs.push_back(relu(sample({each.inputs[0].size(0), each.inputs[1].size(1)})));
          return samples;
        },
    .reference = [](const TensorList& inputs, const Attrs&) -> TensorList {
      return {find_op("relu_grad")({inputs[2], matmul(inputs[0], inputs[1])})};
    },
    .cost = cost_of_product,
});

const Op& matmul_row_sums_op = define_op({
    .name = "matmul_row_sums",
    .infer =
        [](Call& call) {
          infer_matrices(call);
          call.add_output({call.input(0).size(0)}, call.input(0).dtype());
        },
    .samples = matrix_samples,
    .reference = [](const TensorList& inputs, const Attrs&) -> TensorList {
      return {matmul(inputs[0], inputs[1]), sum(inputs[0], 1)};
    },
    .cost = cost_of_product,
});

const Op& matmul_wide_op = define_op({
    .name = "matmul_wide",
    .infer = [](Call& call) { infer_matrices(call, true); },
    .samples = matrix_samples,
    .reference = [](const TensorList& inputs, const Attrs&) -> TensorList { return {matmul(inputs[0], inputs[1])}; },
    .cost = cost_of_product,
});

}  // namespace

bool takes_epilogue(const Call& product) {
  if (product.device().is_cuda() && !CallAccess::kernel(product).has_epilogue) return false;
  const ProductOp op{"", product.op().name() == "linear", Epilogue::none};
  const std::optional<Gemm> gemm = op.gemm_of(product);
  if (!gemm || !(product.device().is_cuda() ? is_small(*gemm) : gemm->dtype == DType::f32)) return false;
  return op.is_linear || product.output().rank() == 2;
}

Tensor linear_relu(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return linear_relu_op({x, weight, bias});
}

Tensor matmul_relu_grad(const Tensor& a, const Tensor& b, const Tensor& y) { return matmul_relu_grad_op({a, b, y}); }

TensorList matmul_row_sums(const Tensor& a, const Tensor& b) { return matmul_row_sums_op.call({a, b}); }

Tensor matmul_wide(const Tensor& a, const Tensor& b) { return matmul_wide_op({a, b}); }

}  // namespace kiln::detail
