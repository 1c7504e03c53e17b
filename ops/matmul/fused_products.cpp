#include "kiln/detail/fused_products.h"

#include "kiln/kernel.h"

namespace kiln::detail {
namespace {

void infer_wide_product(Call& call) {
  const Tensor &a = call.input(0), &b = call.input(1);
  require(a.rank() == 2 && b.rank() == 2 && a.size(1) == b.size(0), "needs [m, k] and [k, n] but got ", a.shape(),
          " and ", b.shape());
  require(is_floating(a.dtype()) && a.dtype() == b.dtype(), "needs two tensors of one floating dtype but got ",
          a.dtype(), " and ", b.dtype());
  call.add_output({a.size(0), b.size(1)}, compute_dtype(a.dtype()));
}

/// Operands of several tiles and of a partial one, either way round, and with no terms or no columns.
std::vector<Sample> wide_product_samples() {
  const auto sample = [](const Shape& shape) { return randn(shape, {.dtype = DType::f64}); };
  return {{{sample({35, 19}), sample({19, 37})}},
          {{sample({12, 8}).transpose(0, 1), sample({4, 12}).transpose(0, 1)}},
          {{sample({2, 0}), sample({0, 3})}},
          {{sample({2, 3}), sample({3, 0})}}};
}

const Op& matmul_wide_op = define_op({
    .name = "matmul_wide",
    .infer = infer_wide_product,
    .samples = wide_product_samples,
    .reference = [](const TensorList& inputs, const Attrs&) -> TensorList { return {matmul(inputs[0], inputs[1])}; },
    .cost = [](const Call& call) { return find_op("matmul").record().cost(call); },
});

}  // namespace

Tensor matmul_wide(const Tensor& a, const Tensor& b) { return matmul_wide_op({a, b}); }

}  // namespace kiln::detail
