#include "harness/lesson.h"

#include "kiln/autograd.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"

namespace lesson {
namespace {

using namespace kiln;
using Forward = Tensor (*)(const TensorList& in);

void infer_like_x(Call& call) {
  for (const Tensor& input : call.inputs())
    require(input.numel() > 0 && input.numel() < 1 << 20, "takes small tensors that are not empty, but got ",
            input.shape());
  call.add_output(call.input(0).shape(), call.input(0).dtype());
}

/// Defines the op from the inputs of `forward`, and dy, to the gradient for the first. Its reference is kiln's tape, so
/// this file gives no answer away. Each case holds inputs of `forward`.
Table backward_of(const std::string& name, std::vector<TensorList> (*cases)(), Forward forward) {
  const auto samples = [=] {
    std::vector<Sample> all;
    for (TensorList& inputs : cases()) {
      inputs.push_back(randn(forward(inputs).shape(), {DType::f64}));
      all.push_back({inputs});
    }
    return all;
  };
  const auto reference = [=](TensorList in, const Attrs& /*attrs*/) {
    const GradMode records(true);
    in[0] = in[0].detach().requires_grad_();
    return grad(forward(in), {in[0]}, {.grad_outputs = {in.back()}});
  };
  const Op& op =
      define_op({.name = name + "_backward", .infer = infer_like_x, .samples = samples, .reference = reference});
  return {.op = op.name()};
}

Tensor normal(const Shape& shape) { return randn(shape, {DType::f64}); }

// The first case of each op is the friendly one that a hurried test would try: square, even and small.
std::vector<TensorList> matrices() { return {{normal({4, 4})}, {normal({3, 43})}}; }
std::vector<TensorList> with_ties() { return {{normal({4, 4})}, {tensor<double>({1, 5, 2, 7, 3, 7}, {2, 3})}}; }
std::vector<TensorList> with_extremes() { return {{normal({4, 4})}, {tensor<double>({-120, -2, 15, 120}, {1, 4})}}; }
std::vector<TensorList> biases() { return {{normal({4}), normal({4, 4})}, {normal({67}), normal({3, 67})}}; }
std::vector<TensorList> products() { return {{normal({4, 4}), normal({4, 4})}, {normal({9, 11}), normal({11, 5})}}; }
std::vector<TensorList> filters() { return {{normal({1, 8}), normal({3})}, {normal({3, 43}), normal({5})}}; }
std::vector<TensorList> short_rows() { return {{normal({2, 32})}, {normal({3, 21})}}; }

std::vector<TensorList> lookups() {
  return {{normal({4, 4}), tensor<int64_t>({2, 0, 3, 1})}, {normal({5, 67}), tensor<int64_t>({3, 1, 3, 0, 3, 1})}};
}

Tensor filter(const TensorList& in) {
  const int64_t taps = in[1].size(0), length = in[0].size(1);
  const Tensor padded = pad(in[0], {taps, 0});
  Tensor y = zeros_like(in[0]);
  for (int64_t k = 0; k < taps; ++k) y = y + in[1][k] * padded.slice(1, taps - k, taps - k + length);
  return y;
}

Tensor unit_rows(const TensorList& in) { return in[0] / sqrt(sum(in[0] * in[0], 1, {.keepdim = true})); }

using In = const TensorList&;

// Before main, since a step's op must exist when any op first runs.
const std::vector<Table> tables = {
    backward_of("row_max", with_ties, [](In in) { return amax(in[0], 1); }),
    backward_of("silu", matrices, [](In in) { return silu(in[0]); }),
    backward_of("row_mean", matrices, [](In in) { return mean(in[0], 1); }),
    backward_of("tanh", matrices, [](In in) { return tanh(in[0]); }),
    backward_of("bias", biases, [](In in) { return in[1] + in[0]; }),
    backward_of("matmul", products, [](In in) { return matmul(in[0], in[1]); }),
    backward_of("softplus", with_extremes, [](In in) { return softplus(in[0]); }),
    backward_of("filter", filters, filter),
    backward_of("log_softmax", matrices, [](In in) { return log_softmax(in[0], 1); }),
    backward_of("embedding", lookups, [](In in) { return embedding(in[1], in[0]); }),
    backward_of("unit_rows", short_rows, unit_rows),
};

}  // namespace

Lesson describe() {
  return {.title = "Lesson 12: find the bug",
          .tables = tables,
          .hint = "Take one at a time. Ask what kind of fault it is, and how its inputs differ from friendly ones."};
}

}  // namespace lesson
