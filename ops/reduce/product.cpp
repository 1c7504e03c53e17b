#include "reduce/product.h"

#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/kernel.h"
#include "reduce/cpu_engine.h"
#include "reduce/record.h"

namespace kiln {
namespace detail {
namespace {

/// For each element, `grad` times the others that it is multiplied with. Those are its twin in the other half of x,
/// and the others of their product. That needs no division, so every derivative is right where elements are 0.
Tensor times_the_others(const Tensor& x, uint32_t reduced, const Tensor& grad) {
  if (x.numel() == 0) return zeros_like(x);
  int dim = 0;
  while (dim < x.rank() && !(has_dim(reduced, dim) && x.size(dim) > 1)) ++dim;
  if (dim == x.rank()) return grad.reshape(x.shape());
  const int64_t half = x.size(dim) / 2, odd = x.size(dim) % 2;
  const TensorList parts = split_with_sizes(x, {half, half, odd}, dim);
  const Tensor pairs = parts[0] * parts[1];
  const Tensor of_pairs = times_the_others(odd == 1 ? cat({pairs, parts[2]}, dim) : pairs, reduced, grad);
  const TensorList others = split_with_sizes(of_pairs, {half, odd}, dim);
  return cat({others[0] * parts[1], others[0] * parts[0], others[1]}, dim);
}

std::vector<Sample> prod_samples() {
  std::vector<Sample> samples = reduction_samples();
  for (Sample& sample : samples) sample.inputs[0] = sample.inputs[0] / 64 + 0.75;
  samples.push_back({{tensor<double>({0, 2, -3, 0, 0, 1.5}, {2, 3})}, ReduceAttrs{0b10, 0b10}});
  samples.push_back({{randint(-3, 4, {5, 3})}, ReduceAttrs{0b01, 0b01}});
  return samples;
}

const Op& prod_op = define_op({
    .name = "prod",
    .infer =
        [](Call& call) {
          const DType dtype = call.input(0).dtype();
          add_reduced_output(call, is_floating(dtype) ? dtype : DType::i64);
        },
    .kernels = {cpu_reduction_kernel<Product>(nullptr)},
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList {
      return {times_the_others(widened(b.input(0)), b.attrs<ReduceAttrs>().reduced, widened(b.grad()))};
    },
    .samples = prod_samples,
    .cost = reduction_cost,
});

}  // namespace
}  // namespace detail

Tensor prod(const Tensor& x, const Dims& dim, const ReduceOptions& options) {
  return detail::reduce(detail::prod_op, autocast_up(x), dim, options);
}

}  // namespace kiln
