#include "harness/lesson.h"

#include "kiln/ops/activation.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/reduce.h"
#include "snake.h"

namespace lesson {
namespace {

using namespace kiln;

/// The exercise's reference takes central differences, as gradcheck does, and so gives nothing away.
TensorList swish_grad_by_differences(const TensorList& in, const Attrs& /*attrs*/) {
  constexpr double h = 1e-5;
  const auto swish = [&](double x_step, double beta_step) {
    return (in[0] + x_step) * sigmoid((in[1] + beta_step) * (in[0] + x_step));
  };
  const Tensor scale = in[2] / (2 * h);
  return {scale * (swish(h, 0) - swish(-h, 0)), sum(scale * (swish(0, h) - swish(0, -h)), 0)};
}

[[maybe_unused]] const Op& swish_grad_op = define_op({
    .name = "swish_grad",
    .infer = infer_by_column,
    .samples = [] { return samples_by_column(true); },
    .reference = swish_grad_by_differences,
});

Table table(const char* op, bool with_dy) {
  return {.op = op,
          .simulated = [=] { return sample_by_column(512, 64, DType::f32, with_dy); },
          .timed = [=] { return sample_by_column(32768, 1024, DType::f32, with_dy); },
          .is_built_in = false};
}

}  // namespace

Lesson describe() {
  return {.title = "Lesson 7: an op of your own",
          .tables = {table("snake", false), table("snake_grad", true), table("swish_grad", true)},
          .hint = "Output 0 is dx, and output 1 dbeta. The slope of s = sigmoid(t) is s (1 - s), and x appears twice.",
          .finale = use_snake};
}

}  // namespace lesson
