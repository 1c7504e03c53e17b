// The op's record: its shapes, its CPU kernel, and its backward rule. kernels.cu adds the GPU's kernels by name.
#include "snake.h"

#include <cmath>

#include "kiln/grad_mode.h"
#include "kiln/kernel.h"

namespace lesson {

using namespace kiln;

void infer_by_column(Call& call) {
  const Tensor &x = call.input(0), &parameter = call.input(1);
  require(x.rank() == 2 && parameter.shape() == Shape{x.size(1)}, "needs a matrix and a value for each column but got ",
          x.shape(), " and ", parameter.shape());
  for (const Tensor& input : call.inputs())
    require(is_floating(input.dtype()) && input.dtype() == x.dtype(), "needs one floating dtype but got ",
            input.dtype(), " beside ", x.dtype());
  call.add_output(x.shape(), x.dtype());
  if (!call.has_input(2)) return;
  require(call.input(2).shape() == x.shape(), "x is ", x.shape(), " but dy is ", call.input(2).shape());
  call.add_output(parameter.shape(), x.dtype());
}

Tensor snake_in_ops(const Tensor& x, const Tensor& alpha) {
  const Tensor sine = sin(alpha * x);
  return x + sine * sine / alpha;
}

namespace {

void snake_on_cpu(const Call& call) {
  with_floating(call.output().dtype(), [&]<class T>() {
    const auto x = call.in_view<T, 2>(0);
    const auto alpha = call.in_view<T, 1>(1);
    const auto y = call.out_view<T, 2>();
    for (int64_t i = 0; i < x.size(0); ++i) {
      for (int64_t j = 0; j < x.size(1); ++j) {
        const Compute<T> value = x(i, j), a = alpha(j), sine = std::sin(a * value);
        y(i, j) = convert<T>(value + sine * sine / a);
      }
    }
  });
}

void snake_grad_on_cpu(const Call& call) {
  with_floating(call.output().dtype(), [&]<class T>() {
    const auto x = call.in_view<T, 2>(0), dy = call.in_view<T, 2>(2);
    const auto alpha = call.in_view<T, 1>(1);
    const auto dx = call.out_view<T, 2>(0);
    const auto dalpha = call.out_view<T, 1>(1);
    for (int64_t j = 0; j < x.size(1); ++j) {
      Compute<T> sum = 0;
      for (int64_t i = 0; i < x.size(0); ++i) {
        const Compute<T> value = x(i, j), a = alpha(j), upstream = dy(i, j);
        const Compute<T> sine = std::sin(a * value), twice = 2 * sine * std::cos(a * value);
        dx(i, j) = convert<T>(upstream * (1 + twice));
        sum += upstream * (value * twice - sine * sine / a) / a;
      }
      dalpha(j) = convert<T>(sum);
    }
  });
}

/// The rule, as README.md derives it.
TensorList gradients_in_ops(const Tensor& x, const Tensor& alpha, const Tensor& dy) {
  const Tensor twice = sin(2 * alpha * x), ratio = sin(alpha * x) / alpha;
  return {dy * (1 + twice), sum(dy * (x * twice / alpha - ratio * ratio), 0)};
}

const Op& snake_grad_op = define_op({
    .name = "snake_grad",
    .infer = infer_by_column,
    .kernels = {{.name = "loops", .strided = true, .run = snake_grad_on_cpu}},
    .samples = [] { return samples_by_column(true); },
    .reference = [](const TensorList& in, const Attrs&) { return gradients_in_ops(in[0], in[1], in[2]); },
});

const Op& snake_op = define_op({
    .name = "snake",
    .infer = infer_by_column,
    .kernels = {{.name = "loops", .strided = true, .run = snake_on_cpu}},
    .keeps = {keep_input(0), keep_input(1)},
    .backward =
        [](const Backward& b) {
          // The tape records a rule only for a second derivative, which it can take of ops but not of the kernel.
          if (is_grad_enabled()) return gradients_in_ops(b.input(0), b.input(1), b.grad());
          return snake_grad_op.call({b.input(0), b.input(1), b.grad()});
        },
    .samples = [] { return samples_by_column(false); },
    .reference = [](const TensorList& in, const Attrs&) -> TensorList { return {snake_in_ops(in[0], in[1])}; },
});

}  // namespace

Tensor snake(const Tensor& x, const Tensor& alpha) { return snake_op({x, alpha}); }

Sample sample_by_column(int64_t rows, int64_t columns, DType dtype, bool with_dy) {
  Sample sample = {{randn({rows, columns}, {dtype}), rand({columns}, {dtype}) + 0.5}};
  if (with_dy) sample.inputs.push_back(randn({rows, columns}, {dtype}));
  return sample;
}

// One short block, and then several blocks each way, the last of them ragged.
std::vector<Sample> samples_by_column(bool with_dy) {
  return {sample_by_column(3, 5, DType::f64, with_dy), sample_by_column(259, 35, DType::f64, with_dy)};
}

}  // namespace lesson
